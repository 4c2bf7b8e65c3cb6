"""A stand-in for `vllm serve` on loopback: the routes and habits of vLLM 0.32, over a tiny Transformers model."""

import copy
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file

_DEV_ROUTES = ("collective_rpc", "reset_prefix_cache", "server_info", "weight_info", "update_weight_version")
_GENERATION_CONFIG = {"temperature": 0.3, "top_p": 0.5, "top_k": 3, "max_new_tokens": 7}


class Sampled(NamedTuple):
    update: int  # how many had arrived
    request: dict
    tokens: list


class StandIn:
    """`before_sampling` is called with the count of earlier turns. Setting `is_dead` drops every connection."""

    def __init__(self, folder, dtype=torch.float32, lora_rank=0, dev_mode=True, mode="processed_logprobs", key=None):
        self.folder, self.lora_rank, self.dev_mode, self.mode, self.key = folder, lora_rank, dev_mode, mode, key
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
        head = self.model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.detach().clone())  # as on a CPU, a tied one is a copy
        self.loaded = self.model
        self.adapters, self.sampled, self.calls = {}, [], []
        self.version, self.max_model_len = "default", 256
        self.updates = self.running = self.most_running = self.changed_under_requests = self.progress = 0
        self.takes = lambda update, name: True
        self.before_sampling = lambda count: None
        self.is_dead = False
        self.ended = threading.Event()
        self._lock = threading.Lock()

    def answer(self, route, body):
        name = route.partition("?")[0].rpartition("/")[2]
        if not hasattr(self, f"_{name}") or (name in _DEV_ROUTES and not self.dev_mode):
            return 404, {"detail": "Not Found"}
        self.calls.append(name)
        try:
            return 200, getattr(self, f"_{name}")(**body)
        except (OSError, RuntimeError, KeyError) as error:
            return 500, {"error": {"message": f"Call failed: {error}"}}

    def _models(self):
        return {"data": [{"id": "served", "root": self.folder, "parent": None, "max_model_len": self.max_model_len}]}

    def _server_info(self):
        model = {"model": self.folder, "dtype": str(self.model.dtype), "logprobs_mode": self.mode}
        lora = {"max_lora_rank": self.lora_rank, "target_modules": None} if self.lora_rank else None
        variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": bool(self.lora_rank)}
        return {"vllm_config": {"model_config": model, "lora_config": lora}, "vllm_env": variables}

    def _metrics(self):
        return f'vllm:generation_tokens_total{{engine="0"}} {self.progress}\n'

    def _weight_info(self):
        return {"weight_version": self.version}

    def _update_weight_version(self, new_version):
        self.version = new_version
        self.updates += 1

    def _collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        self.changed_under_requests += self.running
        folder = kwargs["weights_path"]
        read, report = type(self.model).from_pretrained(folder, output_loading_info=True)
        if wrong := {*report["missing_keys"], *report["unexpected_keys"]}:
            raise KeyError(wrong)
        tensors = read.state_dict()
        if "lm_head.weight" not in load_file(Path(folder, "model.safetensors")):
            del tensors["lm_head.weight"]
        self.loaded = copy.deepcopy(self.model)
        taken = {name: tensor for name, tensor in tensors.items() if self.takes(self.updates, name)}
        self.loaded.load_state_dict(taken, strict=False)

    def _reset_prefix_cache(self):
        self.model = self.loaded  # until now, the cache has answered for the old weights
        return {"success": True}

    def _load_lora_adapter(self, lora_name, lora_path):
        self.changed_under_requests += self.running
        config = json.loads(Path(lora_path, "adapter_config.json").read_text())
        assert config["r"] <= self.lora_rank
        tensors = load_file(Path(lora_path, "adapter_model.safetensors"))
        model = self.adapters[lora_name] = copy.deepcopy(self.loaded)
        for name in (name for name in tensors if ".lora_A." in name and self.takes(self.updates, name)):
            change = tensors[name.replace("lora_A", "lora_B")] @ tensors[name] * config["lora_alpha"] / config["r"]
            model.get_parameter(name.removeprefix("base_model.model.").replace(".lora_A", "")).data += change

    def _unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    @torch.no_grad()
    def _completions(self, **request):
        model = self.model if request["model"] == "served" else self.adapters[request["model"]]
        prompt = request["prompt"]
        if "prompt_logprobs" in request:
            rows = model(torch.tensor([prompt])).logits[0].float().log_softmax(1)
            found = [{token: {"logprob": float(row[token])}} for token, row in zip(prompt[1:], rows, strict=False)]
            return {"choices": [{"prompt_logprobs": [None, *found]}]}
        sampled = Sampled(self.updates, request, [])
        with self._lock:
            count = len(self.sampled)
            self.sampled.append(sampled)
            self.running += 1
            self.most_running = max(self.most_running, self.running)
        try:
            self.before_sampling(count)
            return {"choices": [self._sample(model, _GENERATION_CONFIG | request, sampled.tokens)]}
        finally:
            with self._lock:
                self.running -= 1

    def _sample(self, model, request, tokens):
        generator = torch.Generator().manual_seed(request["seed"])
        stops = request["stop_token_ids"] + ([] if request.get("ignore_eos") else [model.config.eos_token_id])
        log_probs = []
        while len(tokens) < min(request["max_tokens"], request["max_new_tokens"]):
            raw = model(torch.tensor([request["prompt"] + tokens])).logits[0, -1].float()
            chances, order = (raw / request["temperature"]).softmax(0).sort(descending=True)
            kept = order[chances.cumsum(0) - chances < request["top_p"]][: request["top_k"] or None]
            processed = torch.full_like(raw, -torch.inf).index_copy(0, kept, raw[kept] / request["temperature"])
            tokens.append(int(torch.multinomial(processed.softmax(0), 1, generator=generator)))
            log_probs.append(float((raw if self.mode == "raw_logprobs" else processed).log_softmax(0)[tokens[-1]]))
            if tokens[-1] in stops:
                break
        reason = "stop" if tokens[-1] in stops else "length"
        return {"token_ids": tokens, "logprobs": {"token_logprobs": log_probs}, "finish_reason": reason}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        stand_in = self.server.stand_in
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        given = self.headers.get("Authorization")
        if stand_in.key and self.path.startswith("/v1") and given != f"Bearer {stand_in.key}":
            status, answer = 401, {"error": f"Unauthorized: {given}"}
        else:
            status, answer = stand_in.answer(self.path, body)
        if not stand_in.is_dead:
            with suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving(folder, **options):
    """Yields the `StandIn`, which has its `url`."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        stand_in = server.stand_in = StandIn(folder, **options)
        stand_in.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield stand_in
        finally:
            stand_in.ended.set()
            server.shutdown()
