"""vLLM's engine, inside this process: it then has every core, and needs no server."""

import os

# Unless told, it finds its address by a route to a public host, and reports its use.
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

import vllm
from meter import DTYPES, Meter, time_generation
from search import run_at_its_best
from transformers import AutoConfig


def side(meter: Meter) -> None:
    job = meter.job
    tuning = dict(job["tuning"])
    dtype = DTYPES[tuning.pop("weights")]
    length = job["prompt_tokens"] + job["new_tokens"]
    count = len(job["steps"][-1])
    config = AutoConfig.from_pretrained(job["model"])
    # Room for every prompt at once, in whole blocks. By default it takes most of the machine's memory.
    width = config.hidden_size // config.num_attention_heads * getattr(config, "num_key_value_heads", 1)
    room = 2 * config.num_hidden_layers * width * dtype.itemsize * count * (length + 128)
    engine = vllm.LLM(
        job["model"], dtype=dtype, max_model_len=length, max_num_seqs=count, kv_cache_memory_bytes=room, **tuning
    )
    stop = engine.get_tokenizer().eos_token_id

    def generate(prompts: list[list[int]], new_tokens: int, greedy: bool) -> list[list[int]]:
        sampling = vllm.SamplingParams(max_tokens=new_tokens, temperature=0 if greedy else 1, detokenize=False)
        outputs = engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        return [list(each.outputs[0].token_ids) for each in outputs]

    time_generation(meter, generate, stop)


if __name__ == "__main__":
    run_at_its_best(side, vllm.__version__)
