"""A drift in a real engine, and the refresh that repairs it.

    python -m benchmarks.drift runs/maths --endpoint URL --steady maths.jsonl --drifted other.jsonl --out runs/service

The server at --endpoint runs the drafter's export. This sends it the prompts of --steady, which are like the drafter's
training data but new to it, and then those of --drifted, with `draftsmith monitor` watching each period. All drifted
prompts are logged as a gateway would log them, but for the last ones. After `draftsmith refresh` on that log, the old
and the new drafter are compared on those last prompts and on the steady ones, none of which the refresh has seen.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from draftsmith import compare_drafters, monitor_drafter, refresh_drafter
from draftsmith.data.rows import Row
from draftsmith.data.source import reader_of
from draftsmith.pipeline.refresh.traffic import write_rows
from draftsmith.progress import with_interval


def watched(given: argparse.Namespace, rows: list[Row]) -> None:
    """Send the rows, and print the monitor's intervals until all are answered."""
    client = openai.OpenAI(base_url=f"{given.endpoint}/v1", api_key="unused")
    settings = {"model": client.models.list().data[0].id, "temperature": 0, "max_tokens": given.max_new_tokens}
    with ThreadPoolExecutor(given.concurrency) as clients:
        replies = [clients.submit(client.chat.completions.create, messages=row.messages, **settings) for row in rows]
        for found in monitor_drafter(given.drafter, endpoint=given.endpoint, interval=given.interval):
            print(f"  {found.verdict}: τ {with_interval(found.mean_accepted_length, None)} in {found.rounds} rounds")
            if all(reply.done() and reply.result() for reply in replies):
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("drafter")
    for name in "steady", "drifted", "out":
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--endpoint", help="without it, the monitoring is left out")
    parser.add_argument("--minutes", type=float, default=10, help="with 0, the refresh is left out")
    parser.add_argument("--measured", type=int, default=48, help="the prompts of each kind to send and to compare on")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--interval", type=float, default=20)
    given = parser.parse_args()

    steady, drifted = (list(reader_of(name)) for name in (given.steady, given.drifted))
    measured = {"steady": steady[-given.measured :], "drifted": drifted[-given.measured :]}
    logged, logs = drifted[: -given.measured], Path(f"{given.out}-data")
    for name, rows in {"steady": measured["steady"], "drifted": logged[: given.measured]}.items():
        if given.endpoint:
            print(f"The monitor, on {name} traffic:", flush=True)
            watched(given, rows)
    if not given.minutes:
        return

    logs.mkdir(parents=True)
    settings = {"model": "served", "temperature": 0, "max_tokens": given.max_new_tokens}
    lines = ({"timestamp": time.time(), "request": row.to_json() | settings} for row in logged)
    (logs / "requests.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    began = time.monotonic()
    done = refresh_drafter(given.drafter, data=logs / "requests.jsonl", minutes=given.minutes, out=given.out)
    print(f"{done.message} It took {(time.monotonic() - began) / 60:.1f} minutes.")
    for name, rows in measured.items():
        write_rows(file := logs / f"{name}.jsonl", rows)
        found = compare_drafters(given.drafter, done.current, data=file, max_new_tokens=given.max_new_tokens)
        change = with_interval(found.difference, found.interval)
        print(f"On {found.prompts} {name} prompts, τ goes from {found.a:.2f} to {found.b:.2f}: {change}", flush=True)


if __name__ == "__main__":
    main()
