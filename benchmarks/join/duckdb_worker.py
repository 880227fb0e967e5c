"""A bare left join in DuckDB's own environment. Prints JSON."""

import json
import sys
import time

import duckdb
import pyarrow  # noqa: F401  Imported before the clock starts.

JOIN = "FROM read_parquet($rows) scored LEFT JOIN read_parquet($outcomes) outcomes USING (id)"


def main(folder, task):
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    files = {"rows": f"{folder}/scored/*.parquet", "outcomes": f"{folder}/outcomes.parquet"}
    start = time.process_time()
    counts = connection.execute(
        f"SELECT count(*), count(label) {JOIN} GROUP BY day ORDER BY day", files
    ).fetchall()
    if task == "rows":
        for _ in connection.sql(f"SELECT * {JOIN}", params=files).to_arrow_reader(131_072):
            pass
    print(json.dumps({"seconds": time.process_time() - start, "counts": counts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
