"""Rollouts from a stock `vllm serve`. vLLM itself is never imported."""
