"""OpenVINO GenAI as a contender of `fanin-bench generate`.

Its arguments are a folder from `optimum-cli export openvino --weight-format fp32`, a number of threads and a number of
new tokens. Each line of its input is a JSON list of prompts, as token ids. It answers with the nanoseconds they took.
"""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai


def main() -> None:
    folder, threads, new_tokens = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1
    properties = {
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "INFERENCE_NUM_THREADS": threads,
    }
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    config = genai.GenerationConfig()
    config.max_new_tokens = new_tokens
    config.ignore_eos = True
    for line in sys.stdin:
        prompts = [
            openvino.Tensor(np.array([ids], dtype=np.int64)) for ids in json.loads(line)
        ]
        start = time.perf_counter_ns()
        results = pipeline.generate(prompts, [config] * len(prompts))
        elapsed = time.perf_counter_ns() - start
        if any(len(result.m_generation_ids[0]) != new_tokens for result in results):
            sys.exit("a request has ended early")
        print(elapsed, flush=True)


if __name__ == "__main__":
    main()
