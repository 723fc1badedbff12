"""Several tokens a step under async scheduling, for the scripts that ask for a `burst`.

The scheduler books a step before the one ahead of it has ended, so it takes no more tokens than it has made
room for. For a drafter such as EAGLE it leaves slots, which the worker fills and accepts or rejects. vLLM
gives every request the same number of slots. Here the script sets the number, so that one server runs both
plain requests and bursts. All the accounting of those slots is vLLM's.
"""

from vllm.v1.core.sched.async_scheduler import AsyncScheduler


class BurstScheduler(AsyncScheduler):
    def _update_after_schedule(self, scheduler_output):
        super()._update_after_schedule(scheduler_output)
        for request in map(self.requests.get, scheduler_output.num_scheduled_tokens):
            script = request.sampling_params.extra_args
            # Without a speculative config, a grammar's bitmask has no rows for drafts.
            if script and not (request.is_prefill_chunk or request.use_structured_output):
                request.spec_token_ids = [-1] * (max(script.get("burst", 1), script.get("then_burst", 1)) - 1)

    def make_spec_decoding_stats(self, *args, **kwargs):
        """Those are sized by the speculative config too."""
