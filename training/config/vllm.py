"""The settings of rollouts from a vLLM server."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from training.config.fields import Settings, setting
from training.errors import UserError

API_KEY = "VLLM_API_KEY"  # the variable that `vllm serve` reads too


@dataclass(kw_only=True)
class VLLMSettings(Settings):
    vllm_server: str | None = setting(
        None, "the URL of a `vllm serve` that samples the answers; it reads the weights from --output_dir"
    )
    vllm_server_timeout: float = setting(
        240.0, "seconds in which the server must answer or make progress", above=0, at_most=1e6, needs="vllm_server"
    )
    async_rollouts: bool = setting(
        False, "the server samples the next step's answers while this step trains", needs="vllm_server"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.vllm_server:
            return
        self.vllm_server = _base_url(self.vllm_server)
        for name, unset in (("enable_hybrid_engine", False), ("rollout_dtype", "auto")):
            if getattr(self, name, unset) != unset:
                raise UserError(f"--{name} has no effect where --vllm_server samples. Leave one of them out.")


def _base_url(given: str) -> str:
    """Also from `host:8000`, and from the `/v1` that OpenAI's clients take. No error quotes it: it may hold a key."""
    if "@" in given or "?" in given:
        raise UserError(
            f"--vllm_server is stored with the run, so it takes no password and no query. Put a key into {API_KEY}."
        )
    try:
        url = urlsplit(given.strip() if "://" in given else f"http://{given.strip()}")
        is_named = "://" in given or url.port  # a lone word is more likely a slip than a host
        is_plain = url.geturl().isascii() and " " not in url.geturl()
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and is_named and is_plain:
            return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/').removesuffix('/v1')}"
    except ValueError:
        pass
    raise UserError("--vllm_server must be a URL such as http://127.0.0.1:8000.")
