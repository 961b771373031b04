"""A stand-in for vLLM with hidden-state extraction. It speaks the same protocol for a stock transformers model."""

import base64
import fcntl
import io
import json
import secrets
import shlex
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file

from draftsmith.models.loading.multimodal import backbone_of
from draftsmith.models.loading.processor import processor_for
from tests import tiny
from tests.loopback import serving

ONE_PASS_AT_A_TIME = threading.Lock()


class TeacherServer:
    def __init__(self, model, layers, folder, names=("served",), context=256):
        self.model = tiny.stock(model) if isinstance(model, str) else model
        self.layers, self.folder, self.names, self.context = sorted(layers), Path(folder), names, context
        self.requests, self.most_files = [], 0
        self.is_down, self.hang_ups, self.takes_images = False, 0, True
        (awake := threading.Event()).set()
        self.awake = awake  # Clearing it makes the server silent, with its connections open.
        self.on_request = lambda body: None
        self.tamper = lambda reply, tensors: None

    @classmethod
    def started_by(cls, command, **changes):
        """Read a `vllm serve` command as vLLM would."""
        words = shlex.split(command)

        def after(flag):
            return words[words.index(flag) + 1]

        speculation, transfer = (json.loads(after(flag)) for flag in ("--speculative-config", "--kv-transfer-config"))
        assert words[:2] == ["vllm", "serve"]
        assert (speculation["method"], transfer["kv_role"]) == ("extract_hidden_states", "kv_producer")
        settings = {
            "model": words[2],
            "layers": speculation["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"],
            "folder": transfer["kv_connector_extra_config"]["shared_storage_path"],
            "names": words[words.index("--served-model-name") + 1 :][:2],
            "context": int(after("--max-model-len")),
        }
        return cls(**settings | changes)

    @contextmanager
    def running(self):
        with serving(self.answer) as self.url:
            try:
                yield self
            finally:
                self.awake.set()

    def answer(self, method, path, headers, content):
        if self.hang_ups > 0:
            self.hang_ups -= 1
            return None
        self.awake.wait()
        if path == "/health" and not self.is_down:
            return 200, {}
        if path == "/v1/models" and not self.is_down:
            return 200, {"data": [{"id": name, "max_model_len": self.context} for name in self.names]}
        if method == "POST":
            self.on_request(body := json.loads(content))
        if self.is_down:
            return None
        if path == "/inference/v1/generate" and self.takes_images:
            path, body = "/v1/completions", self.as_completion(body)
        if path != "/v1/completions" or body["model"] not in self.names:
            return 404, {}
        if len(body["prompt"]) + body["max_tokens"] > self.context:
            return 400, {"error": "too long"}
        self.requests.append(body)
        self.folder.mkdir(parents=True, exist_ok=True)
        file = self.folder / f"cmpl-{body.get('request_id', 'anonymous')}-0-{secrets.token_hex(4)}.safetensors"
        fcntl.flock(lock := Path(f"{file}.lock").open("w"), fcntl.LOCK_EX)  # noqa: SIM115
        with ONE_PASS_AT_A_TIME:
            choice, tensors = self.complete(body)
        reply = {"choices": [choice], "kv_transfer_params": {"hidden_states_path": str(file)}}
        self.tamper(reply, tensors)
        threading.Thread(target=self.write, args=(tensors, file, lock)).start()
        return None if self.is_down else (200, reply)

    def as_completion(self, body):
        """Expand each marker with the stock processor, and keep the tokens around it as they are."""
        assert not body["sampling_params"].keys() & {"return_token_ids", "request_id", "kv_transfer_params"}
        stock = processor_for(self.model.name_or_path, self.model.config, False)._stock
        files = [base64.b64decode(part["url"].partition(",")[2]) for part in body["content_parts"]]
        inputs = stock.image_processor([Image.open(io.BytesIO(file)) for file in files], return_tensors="pt")
        counts, marker = iter(inputs["image_grid_thw"].prod(dim=1) // 4), self.model.config.image_token_id
        prompt = [token for token in body["token_ids"] for _ in range(next(counts) if token == marker else 1)]
        return body | body["sampling_params"] | {"prompt": prompt, "images": inputs}

    def forward(self, tokens, images):
        ids = torch.tensor([tokens])
        kinds = {"mm_token_type_ids": (ids == self.model.config.image_token_id).int(), **images} if images else {}
        if hasattr(self.model.base_model, "rope_deltas"):
            self.model.base_model.rope_deltas = None
        return self.model(ids, use_cache=False, **kinds)

    def write(self, tensors, file, lock):
        """As in vLLM, the file is whole only some time after the reply."""
        with lock:
            file.write_bytes(b"half")
            time.sleep(0.005)
            save_file(tensors, file)
            self.most_files = max(self.most_files, len(list(self.folder.glob("*.safetensors"))))

    @torch.no_grad()
    def complete(self, body):
        tokens, steps = list(body["prompt"]), []
        stops = {*body.get("stop_token_ids", ()), *([] if body.get("ignore_eos") else [tiny.END])}
        draws = torch.Generator().manual_seed(body.get("seed", 0))
        while len(steps) < body["max_tokens"] and not (steps and tokens[-1] in stops):
            logits = self.forward(tokens, body.get("images")).logits[0, -1].float()
            best = logits.log_softmax(0).topk(body.get("logprobs", 1))
            steps.append({f"token_id:{token}": float(value) for value, token in zip(*best, strict=True)})
            logits[[int(token) for token, bias in body.get("logit_bias", {}).items() if bias == -100]] = -torch.inf
            if temperature := body.get("temperature", 1):
                logits = logits / temperature - torch.empty_like(logits).exponential_(generator=draws).log()
            tokens.append(int(logits.argmax()))
        choice = {"token_ids": tokens[len(body["prompt"]) :]}
        choice["logprobs"] = {"top_logprobs": steps} if "logprobs" in body else None
        read = tokens[:-1] if body.get("kv_transfer_params", {}).get("include_output_tokens") else body["prompt"]
        return choice, {"token_ids": torch.tensor(read), "hidden_states": self.states(read, body.get("images"))}

    def states(self, tokens, images=None):
        """The input of each layer, and after the last layer the input of the final norm."""
        backbone, streams = backbone_of(self.model), []
        stack = next(part for part in backbone.children() if isinstance(part, torch.nn.ModuleList))
        norm = [part for part in backbone.children() if "Norm" in type(part).__name__][-1]
        hooks = [
            part.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0][0])) for part in (*stack, norm)
        ]
        self.forward(tokens, images)
        for hook in hooks:
            hook.remove()
        return torch.stack([streams[layer] for layer in self.layers], dim=1)


def files_in(folder):
    return sorted(file.name for file in Path(folder).iterdir())


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False
