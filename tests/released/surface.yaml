# What commit 27c53ba offers. Never edit an entry: a program may rely on each.
callables:
  ablation.Objective: config
  ablation.Objective.named: name
  ablation.Objective.advantages: rewards
  ablation.Objective.token_weights: mask, max_tokens
  ablation.Objective.token_loss: logps, advantages, old_logps, ref_logps
  ablation.Objective.ignores_zero_advantage: null
  ablation.Objective.batch: mask, rewards, *, group_size, max_tokens, old_logps=None, ref_logps=None, dtype=torch.float32
  ablation.compare: baseline, candidate, *, confidence=0.95
  ablation.load_study: folder
  ablation.policy_loss: logps, mask, rewards, *, objective, group_size, max_tokens, old_logps=None, ref_logps=None, beta=0.0, epsilon=0.2
  ablation_kernels.FusedKernel: null
  ablation_kernels.FusedKernel.row_statistics: products, head
  ablation_kernels.FusedKernel.write_softmax_gradient: products, head, rows, factors
  ablation_kernels.Head: weight, bias=None, temperature=1.0, logit_scale=1.0, softcap=None
  ablation_kernels.Head.transform: products
  ablation_kernels.Head.slope: logits
  ablation_kernels.Head.logits: hidden
  ablation_kernels.HeadOutput: loss, logprobs, entropy=None
  ablation_kernels.Kernel: null
  ablation_kernels.Kernel.logprobs: hidden, head, targets, states=None
  ablation_kernels.Kernel.loss: hidden, head, targets, token_loss, states=None
  ablation_kernels.Kernel.is_interpreted: device
  ablation_kernels.ReferenceKernel: null
  ablation_kernels.ReferenceKernel.logprobs: hidden, head, targets, states=None
  ablation_kernels.TritonKernel: chunk_rows=None
  ablation_kernels.TritonKernel.is_interpreted: device
  ablation_kernels.TritonKernel.row_statistics: products, head
  ablation_kernels.TritonKernel.write_softmax_gradient: products, head, rows, factors
  ablation_kernels.token_logprobs: hidden, weight, targets, *, kernel, bias=None, temperature=1.0, logit_scale=1.0, softcap=None
  ablation_verifiers.CountdownVerifier: null
  ablation_verifiers.CountdownVerifier.__call__: '*, completion, answer'
  ablation_verifiers.CountdownVerifier.read_reference: answer
  ablation_verifiers.ExactVerifier: '*, ignore_case=True'
  ablation_verifiers.ExactVerifier.__call__: '*, completion, answer'
  ablation_verifiers.ExactVerifier.read_reference: answer
  ablation_verifiers.MathVerifier: '*, seconds=0.7'
  ablation_verifiers.MathVerifier.__call__: '*, completion, answer'
  ablation_verifiers.MathVerifier.read_reference: answer
  ablation_verifiers.MathVerifier.check_reference: answer
  ablation_verifiers.MathVerifier.close: ''
  ablation_verifiers.NumberVerifier: null
  ablation_verifiers.NumberVerifier.__call__: '*, completion, answer'
  ablation_verifiers.NumberVerifier.read_reference: answer
  ablation_verifiers.Outcome: null
  ablation_verifiers.Outcome.RIGHT: null
  ablation_verifiers.Outcome.WRONG: null
  ablation_verifiers.Outcome.NO_ANSWER: null
  ablation_verifiers.Outcome.TIMEOUT: null
  ablation_verifiers.Outcome.ERROR: null
  ablation_verifiers.Verdict: outcome, detail=''
  ablation_verifiers.Verdict.correct: null
  ablation_verifiers.Verdict.of: correct
  ablation_verifiers.verify: '*, completion, answer'
  ablation.objective.Objective: config
  ablation.objective.Objective.named: name
  ablation.objective.Objective.advantages: rewards
  ablation.objective.Objective.token_weights: mask, max_tokens
  ablation.objective.Objective.token_loss: logps, advantages, old_logps, ref_logps
  ablation.objective.Objective.ignores_zero_advantage: null
  ablation.objective.Objective.batch: mask, rewards, *, group_size, max_tokens, old_logps=None, ref_logps=None, dtype=torch.float32
  ablation.rollout.forked.ForkedRollout: policy, decoding, seed, max_rows=256, cache_gb=None
  ablation.rollout.forked.ForkedRollout.sample: prompts, samples, seed
  ablation.rollout.forked.ForkedRollout.sample_with_greedy: prompts, samples, seed
  ablation.rollout.generate.TransformersRollout: policy, decoding, seed, max_rows=256
  ablation.rollout.generate.TransformersRollout.sample: prompts, samples, seed
  ablation.rollout.generate.TransformersRollout.sample_with_greedy: prompts, samples, seed
  ablation.rollout.vllm.VllmRollout: policy, decoding, seed
  ablation.rollout.vllm.VllmRollout.sample: prompts, samples, seed
  ablation.rollout.vllm.VllmRollout.close: ''
  ablation.rollout.vllm.VllmRollout.sync_weights: ''
  ablation.sampling.curriculum.CurriculumSampler: problems, config, seed, *, candidates=16, explore=0.125, half_life=20.0, cost_weight=1.0
  ablation.sampling.curriculum.CurriculumSampler.collect: roll_out
  ablation.sampling.curriculum.CurriculumSampler.state: ''
  ablation.sampling.curriculum.CurriculumSampler.restore: state
  ablation.sampling.refill.RefillSampler: problems, config, seed, *, rounds=3
  ablation.sampling.refill.RefillSampler.collect: roll_out
  ablation.sampling.uniform.UniformSampler: problems, config, seed
  ablation.sampling.uniform.UniformSampler.collect: roll_out
  ablation.sampling.uniform.UniformSampler.draw: count
  ablation.sampling.uniform.UniformSampler.state: ''
  ablation.sampling.uniform.UniformSampler.restore: state
  ablation.tasks.arithmetic.arithmetic: '*, operations, terms, digits, sizes'
  ablation.tasks.countdown.countdown: '*, numbers, largest, sizes'
  ablation.tasks.from_files.read_task: '*, train=None, dev=None, held_out=None, dataset=None, subset=None, revision=None, prompt_column=None, answer_column=None, difficulty_column=None, key_column=None,
    encoding=None, decimal=None'
  ablation.tasks.minimum.minimum: '*, numbers, digits, sizes'
  ablation.training.dense.DenseUpdate: null
  ablation.training.dense.DenseUpdate.micro_batches: batch, training
  ablation.training.dense.DenseUpdate.hidden: batch
  ablation.training.native.NativeTrainer: config, policy, problems
  ablation.training.native.NativeTrainer.train: progress
  ablation.training.native.NativeTrainer.roll_out: problems
  ablation.training.native.NativeTrainer.learn: groups
  ablation.training.native.NativeTrainer.state: ''
  ablation.training.native.NativeTrainer.restore: state
  ablation.training.native.NativeTrainer.close: ''
  ablation.training.packed.PackedUpdate: policy, kernel, objective, config, temperature
  ablation.training.packed.PackedUpdate.micro_batches: batch, training
  ablation.training.packed.PackedUpdate.running: batch
  ablation.training.packed.PackedUpdate.hidden: batch
  ablation.training.trackers.TensorBoard: config, folder
  ablation.training.trackers.TensorBoard.log: step, metrics
  ablation.training.trackers.TensorBoard.close: ''
  ablation.training.trackers.Tracker: config, folder
  ablation.training.trackers.Tracker.log: step, metrics
  ablation.training.trackers.Tracker.close: ''
  ablation.training.trackers.WeightsAndBiases: config, folder, project, entity, mode
  ablation.training.trackers.WeightsAndBiases.log: step, metrics
  ablation.training.trackers.WeightsAndBiases.close: ''
  ablation.training.trl_trainer.TrlTrainer: config, policy, problems, micro_batch=None
  ablation.training.trl_trainer.TrlTrainer.train: progress
  ablation.training.trl_trainer.TrlTrainer.state: ''
  ablation.training.trl_trainer.TrlTrainer.restore: state
  ablation.training.trl_trainer.TrlTrainer.close: ''
  ablation.trl_kernel.TrlKernel: chunk_size=32768
  ablation.trl_kernel.TrlKernel.logprobs: hidden, head, targets, states=None
  ablation.trl_kernel.TrlKernel.loss: hidden, head, targets, token_loss, states=None
  ablation.study.store.read_study: folder
  ablation.training.update.Update: policy, kernel, objective, config, temperature
  ablation.training.update.Update.micro_batches: batch, training
  ablation.training.update.Update.hidden: batch
  ablation.training.update.Update.running: batch
  ablation.training.update.Update.backward: batch
  ablation.training.update.Update.logprobs: batch
  ablation.rollout.engine.Rollout: policy, decoding, seed
  ablation.rollout.engine.Rollout.sample: prompts, samples, seed
  ablation.rollout.engine.Rollout.close: ''
  ablation.training.trainer.Trainer: config, policy, problems
  ablation.training.trainer.Trainer.train: progress
  ablation.training.trainer.Trainer.state: ''
  ablation.training.trainer.Trainer.restore: state
  ablation.training.trainer.Trainer.close: ''
  ablation.records.Completion: tokens, truncated, logprobs=()
  ablation.records.Group: problem, prompt, completions, rewards, outcomes=()
  ablation.records.Group.has_contrast: null
  ablation.records.Problem: id, prompt, answer, difficulty='', source=''
options:
  budget=cluster:
    budget.hours: 200
    budget.contingency: 0.1
    budget.restarts: 5
  budget=gpu_day:
    budget.hours: 24
    budget.contingency: 0.03
  budget=laptop:
    budget.hours: 0.25
    budget.steps: null
    budget.contingency: 0.05
    budget.restarts: 3
    budget.watchdog_seconds: 1800
  budget=quick:
    budget.hours: 0.43
    budget.contingency: 0.01
  config:
    seed: 0
    model.name: ???
    model.revision: null
    model.lora.rank: 0
    model.lora.alpha: 16
    model.lora.targets: []
    update.token_budget: null
    update.checkpointing: false
    objective._target_: ablation.objective.Objective
    objective.std_scaling: true
    objective.reduction: completion
    objective.epsilon: 0.2
    objective.epsilon_high: null
    objective.beta: 0.0
    objective.iterations: 1
    objective.mask_truncated: false
    objective.importance_cap: null
    sampling.group_size: 8
    sampling.prompts_per_step: 8
    optimizer.lr: 1.0e-05
    optimizer.max_grad_norm: 1.0
    runtime.device: auto
    runtime.precision: auto
    runtime.devices: 1
    runtime.nodes: 1
    runtime.threads: null
    runtime.checkpoint_seconds: 600
    runtime.save_model: null
  decoding=default:
    decoding.max_tokens: 256
    decoding.max_prompt_tokens: 1024
    decoding.temperature: 1.0
    decoding.top_k: 0
    decoding.top_p: 1.0
    decoding.stop: []
  eval=default:
    eval.items: 128
    eval.samples: 4
    eval.seed: 0
    eval.dev_items: 64
    eval.dev_points: 0
  gate=default:
    gate.precisions:
    - fp32
    - bf16
    - fp16
    gate.reference_factor: 3.0
    gate.floor.fp32: 2.0e-05
    gate.floor.bf16: 0.004
    gate.floor.fp16: 0.0005
    gate.bias_floor.fp32: 2.0e-06
    gate.bias_floor.bf16: 0.0003
    gate.bias_floor.fp16: 4.0e-05
    gate.bias_sigmas: 6.0
    gate.trajectory_steps: 4
    gate.model_floor: 0.0001
    gate.logprob_floor: 0.001
    gate.engine_factor: 6.0
    gate.false_alarm: 1.0e-06
    gate.capture: true
    gate.prompt_tokens: 8
    gate.completion_tokens: 4
    gate.samples: 32
    gate.batches: []
    gate.groups: null
  kernel=fused:
    kernel._target_: ablation_kernels.FusedKernel
    kernel.chunk_rows: null
  kernel=reference:
    kernel._target_: ablation_kernels.ReferenceKernel
  kernel=triton:
    kernel._target_: ablation_kernels.TritonKernel
    kernel.chunk_rows: null
  kernel=trl:
    kernel._target_: ablation.trl_kernel.TrlKernel
    kernel.chunk_size: 32768
  model=qwen2_5_1_5b:
    model.name: Qwen/Qwen2.5-1.5B-Instruct
  model=smollm2_135m:
    model.name: HuggingFaceTB/SmolLM2-135M-Instruct
  model=smollm2_360m:
    model.name: HuggingFaceTB/SmolLM2-360M-Instruct
  objective=dapo:
    objective.std_scaling: true
    objective.reduction: token
    objective.epsilon_high: 0.28
  objective=dr_grpo:
    objective.std_scaling: false
    objective.reduction: max_tokens
  objective=grpo:
    objective.std_scaling: true
    objective.reduction: completion
  optimizer=adamw:
    optimizer._target_: torch.optim.AdamW
    optimizer.betas:
    - 0.9
    - 0.999
    optimizer.eps: 1.0e-08
    optimizer.weight_decay: 0.0
    optimizer.fused: true
  rollout=forked:
    rollout._target_: ablation.rollout.forked.ForkedRollout
    rollout.max_rows: 256
    rollout.cache_gb: null
  rollout=transformers:
    rollout._target_: ablation.rollout.generate.TransformersRollout
    rollout.max_rows: 256
  rollout=vllm:
    rollout._target_: ablation.rollout.vllm.VllmRollout
    rollout.memory_fraction: 0.3
    rollout.sleep: true
    rollout.eager: false
    rollout.gap_factor: 10
  sampling=curriculum:
    sampling._target_: ablation.sampling.curriculum.CurriculumSampler
    sampling.candidates: 16
    sampling.explore: 0.125
    sampling.half_life: 20
    sampling.cost_weight: 1.0
  sampling=refill:
    sampling._target_: ablation.sampling.refill.RefillSampler
    sampling.rounds: 3
  sampling=uniform:
    sampling._target_: ablation.sampling.uniform.UniformSampler
  study=cluster: {}
  study=cpu: {}
  study=default:
    study.metric: sampled
    study.margin: 0.02
    study.seeds: []
    study.stage1: {}
    study.stage2: {}
    study.timing_repeats: 5
    study.workers: null
    study.wait: true
    study.step_sbatch: {}
  study=gpu: {}
  study=quick: {}
  task=arithmetic:
    task._target_: ablation.tasks.arithmetic.arithmetic
    task.operations: add
    task.terms: 2
    task.digits: 2
    task.sizes.train: 4096
    task.sizes.dev: 256
    task.sizes.held_out: 512
    task.template: '{problem} ='
    task.chat: false
    task.system: ''
    task.examples: []
    task.shots: 1
    decoding.max_tokens: 12
    decoding.stop:
    - '

      '
  task=countdown:
    task._target_: ablation.tasks.countdown.countdown
    task.numbers:
    - 3
    - 4
    task.largest: 25
    task.sizes.train: 4096
    task.sizes.dev: 256
    task.sizes.held_out: 512
    task.template: '{problem} Use each number once, with + - * / and brackets. Put the expression in \boxed{}.'
    task.chat: null
    task.system: ''
    task.examples: []
    task.shots: 0
  task=file:
    task._target_: ablation.tasks.from_files.read_task
    task.train: null
    task.dev: null
    task.held_out: null
    task.dataset: null
    task.subset: null
    task.revision: null
    task.prompt_column: null
    task.answer_column: null
    task.difficulty_column: null
    task.key_column: null
    task.encoding: null
    task.decimal: null
    task.split_seed: 0
    task.dev_size: null
    task.held_out_size: null
    task.skip_invalid: false
    task.drop_overlap: false
    task.template: '{problem}'
    task.chat: null
    task.system: ''
    task.examples: []
    task.shots: 0
  task=gsm8k:
    task.dataset: openai/gsm8k
    task.subset: main
    task.template: '{problem}

      Reason step by step, and put the final answer in \boxed{}.'
    decoding.max_tokens: 384
  task=math:
    task.dataset: DigitalLearningGmbH/MATH-lighteval
    task.subset: null
    task.decimal: point
    task.skip_invalid: true
    task.drop_overlap: true
    decoding.max_tokens: 1024
  task=minimum:
    task._target_: ablation.tasks.minimum.minimum
    task.numbers: 4
    task.digits: 2
    task.sizes.train: 4096
    task.sizes.dev: 256
    task.sizes.held_out: 512
    task.template: '{problem} ='
    task.chat: false
    task.system: ''
    task.examples:
    - problem: min(8, 3, 5)
      completion: '3'
    task.shots: 0
    decoding.max_tokens: 6
    decoding.stop:
    - '

      '
  task=minimum_mixed:
    task.numbers:
    - 3
    - 4
    - 5
    - 6
    - 7
    - 8
    - 9
    - 10
    task.digits:
    - 1
    - 2
    - 3
    - 4
    decoding.max_tokens: 8
  task=minimum_short:
    task.numbers:
    - 3
    - 4
    - 5
    - 6
    task.digits:
    - 1
    - 2
    - 3
  tracker=none:
    tracker._target_: ablation.training.trackers.Tracker
  tracker=tensorboard:
    tracker._target_: ablation.training.trackers.TensorBoard
  tracker=wandb:
    tracker._target_: ablation.training.trackers.WeightsAndBiases
    tracker.project: grpo-ablation
    tracker.entity: null
    tracker.mode: online
  trainer=native:
    trainer._target_: ablation.training.native.NativeTrainer
  trainer=trl:
    trainer._target_: ablation.training.trl_trainer.TrlTrainer
    trainer.micro_batch: null
  update=dense:
    update._target_: ablation.training.dense.DenseUpdate
  update=packed:
    update._target_: ablation.training.packed.PackedUpdate
  verifier=countdown:
    verifier._target_: ablation_verifiers.CountdownVerifier
    verifier.random_reward: null
  verifier=exact:
    verifier._target_: ablation_verifiers.ExactVerifier
    verifier.ignore_case: true
    verifier.random_reward: null
  verifier=math:
    verifier._target_: ablation_verifiers.MathVerifier
    verifier.seconds: 0.7
    verifier.random_reward: null
  verifier=number:
    verifier._target_: ablation_verifiers.NumberVerifier
    verifier.random_reward: null
  verifier=random:
    verifier.random_reward: 0.5
