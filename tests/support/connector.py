"""A KV connector that moves no blocks, and logs each request that vLLM tells it to let go of."""

import json
import os
from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


class Connector(KVConnectorBase_V1):
    def request_finished(self, request, block_ids):
        if tag := (request.kv_transfer_params or {}).get("tag"):
            with Path(os.environ["PUPPET_LOG"]).open("a") as log:
                log.write(json.dumps({"tag": tag, "event": "freed"}) + "\n")
        return False, None

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def _nothing(self, *args, **kwargs):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
