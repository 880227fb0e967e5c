"""One plain function per task."""
