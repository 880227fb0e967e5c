"""The gate over whole schedules, beside never acting, the published recipe, an oracle and drift monitors."""
