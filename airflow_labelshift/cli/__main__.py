from airflow_labelshift.cli import main

main()
