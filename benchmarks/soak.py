"""Memory over many storms of requests that end in every way: `python -m benchmarks.soak`."""

from benchmarks.fleet import TURNSTILE, fleet, frontend
from tests.support.storm import storm

ROUNDS, REQUESTS = 8, 1000

if __name__ == "__main__":
    with fleet(TURNSTILE, TURNSTILE_STALL_TIME="1s") as started:
        server = started[TURNSTILE]
        print("| requests | resident MiB |\n|---|---|")
        for done in range(1, ROUNDS + 1):
            storm(server, REQUESTS, seed=done)
            print(f"| {done * REQUESTS:,} | {frontend(server).memory_info().rss / 2**20:.1f} |", flush=True)
