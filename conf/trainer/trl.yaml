# The stock GRPOTrainer, with its own kernel, update and rollout. It uses vLLM if `rollout=vllm`.
_target_: ablation.training.trl_arm.trainer.TrlTrainer
micro_batch: null # rows in a forward pass; null chooses by the device and the length of a row
