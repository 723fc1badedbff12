"""Scripts for clients that cannot send `vllm_xargs`. Each waits in a file until a prompt has its cue."""

import json
import time


class Cues:
    """The test adds scripts to a folder, and the scripted worker takes them out."""

    def __init__(self, folder):
        self._folder = folder

    def add(self, cue, script):
        self._folder.mkdir(exist_ok=True)
        draft = self._folder / f"{time.monotonic_ns():020}.draft"
        draft.write_text(json.dumps([cue, script]))
        draft.rename(draft.with_suffix(".json"))

    def take(self, prompt):
        """The script whose cue comes last in this text. Of several with that cue, it is the oldest."""
        waiting = {path: json.loads(path.read_text()) for path in self.waiting()}
        places = {path: prompt.rfind(cue) for path, (cue, _) in waiting.items() if cue in prompt}
        if not places:
            return {}
        chosen = max(places, key=places.get)
        chosen.unlink()
        return waiting[chosen][1]

    def waiting(self):
        return sorted(self._folder.glob("*.json"))

    def clear(self):
        for path in self.waiting():
            path.unlink()
