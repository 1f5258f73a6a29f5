# @package _global_
# Real models from their own libraries, which come with: pip install "gradgauge[models]"
# A large size has a published width, with fewer layers or samples so that two cores can time it.
timeout: 1800
inline_scenarios:
  bert:
    _target_: gradgauge.models.bert.case
    summary: BERT from Transformers, trained on masked words with dropout.
    for_use: training
    default_cells: &rivals [eager, jit_script, jit_trace, aot_eager, inductor, make_fx_inductor, joint_inductor]
    sizes:
      small: {}
      large:  # BERT-Base
        probes: first_order
        hidden_size: 768
        intermediate_size: 3072
        num_attention_heads: 12
        vocab_size: 4096
        length: 128
  llama_lora:
    _target_: gradgauge.models.llama_lora.case
    summary: A Llama from Transformers, fine-tuned through the LoRA adapters of PEFT.
    for_use: training
    default_cells: *rivals
    sizes:
      small: {}
      large:  # SmolLM2-360M
        probes: first_order
        hidden_size: 960
        intermediate_size: 2560
        num_attention_heads: 15
        num_key_value_heads: 5
        vocab_size: 4096
        length: 128
        rank: 8
  mamba:
    _target_: gradgauge.models.mamba.case
    summary: A state-space model from Transformers, whose scan is a Python loop.
    for_use: training
    default_cells: *rivals
    sizes:
      small: {}
      large:  # Mamba-130M
        probes: first_order
        hidden_size: 768
        state_size: 16
        length: 16
        samples: 16
  mixtral:
    _target_: gradgauge.models.mixtral.case
    summary: A mixture of experts from Transformers.
    for_use: training
    default_cells: *rivals
    sizes:
      small: {}
      large:  # Granite 3.0 1B-A400M
        probes: first_order
        hidden_size: 1024
        intermediate_size: 512
        num_attention_heads: 16
        num_key_value_heads: 8
        num_hidden_layers: 1
        experts: 8
        length: 128
  resnet:
    _target_: gradgauge.models.resnet.case
    summary: A ResNet from Transformers, with batch normalisation in training mode.
    for_use: training
    default_cells: *rivals
    sizes:
      small: {}
      large:  # ResNet-18
        probes: first_order
        embedding_size: 64
        hidden_sizes: [64, 128, 256, 512]
        depths: [1, 1, 1, 1]
        pixels: 128
  vit:
    _target_: gradgauge.models.vit.case
    summary: A vision transformer from Transformers.
    for_use: training
    default_cells: *rivals
    sizes:
      small: {}
      large:  # ViT-B/16
        probes: first_order
        hidden_size: 768
        intermediate_size: 3072
        num_attention_heads: 12
        patch_size: 16
        pixels: 224
        samples: 2
  pyg_gat:
    _target_: gradgauge.models.pyg_gat.case
    summary: A graph attention network from PyTorch Geometric.
    for_use: training
    default_cells: *rivals
    sizes:
      small: {}
      large:  # GAT on PPI
        probes: first_order
        nodes: 512
        features: 50
        width: 1024
        classes: 121
  neural_ode:
    _target_: gradgauge.models.neural_ode.case
    summary: A neural ODE, differentiated through torchdiffeq's Runge-Kutta steps.
    for_use: training
    default_cells: *rivals
    sizes:
      small: {}
      large:  # FFJORD on MINIBOONE
        probes: first_order
        samples: 1000
        features: 43
        width: 860
  deepxde_pinn:
    _target_: gradgauge.models.deepxde_pinn.case
    summary: Burgers' equation, with DeepXDE's network and derivative operators.
    for_use: training
    default_cells: &with_inner_gradient
      [eager, jit_script, jit_trace, aot_eager, inductor, inductor_traced_autograd, make_fx_inductor, joint_inductor]
    sizes:
      small: {}
      large:  # the 100 units of Raissi's Schrödinger PINN
        probes: first_order
        points: 8192
        width: 100
        depth: 5
  maml:
    _target_: gradgauge.models.maml.case
    summary: MAML, differentiated through two inner steps of higher's SGD.
    for_use: training
    default_cells: *with_inner_gradient
    sizes:
      small: {}
      large:  # MAML's network without convolutions, on Omniglot
        probes: first_order
        samples: 100
        widths: [784, 256, 128, 64, 64, 5]
  gradient_penalty:
    _target_: gradgauge.models.gradient_penalty.case
    summary: The loss of a WGAN-GP critic under spectral normalisation.
    for_use: training
    default_cells: *with_inner_gradient
    sizes:
      small: {}
      large:  # the 128 channels of WGAN-GP's critic on CIFAR-10
        probes: first_order
        samples: 16
        width: 128
        pixels: 32
  torchani:
    _target_: gradgauge.models.torchani.case
    summary: A TorchANI potential that finds its own neighbours, trained on forces.
    for_use: training
    default_cells: *with_inner_gradient
    sizes:
      small: {}
      large:  # ANI-2x, whose networks the small size has too
        probes: first_order
        atoms: 128
  pyg_schnet:
    _target_: gradgauge.models.pyg_schnet.case
    summary: PyTorch Geometric's SchNet, trained on forces.
    for_use: training
    default_cells: *with_inner_gradient
    sizes:
      small: {}
      large:  # SchNet on QM9
        probes: first_order
        atoms: 256
        width: 128
        layers: 3
        basis: 50
  mace:
    _target_: gradgauge.models.mace.case
    summary: MACE, trained on energies and forces.
    for_use: training
    default_cells: &with_own_compile
      [eager, jit_script, jit_trace, aot_eager, inductor, inductor_traced_autograd, library, make_fx_inductor, joint_inductor]
    sizes:
      small: {}
      large:  # MACE-MP-0 medium
        probes: first_order
        atoms: 32
        channels: 128
        max_ell: 3
        correlation: 3
        radial: [64, 64, 64]
  nequip:
    _target_: gradgauge.models.nequip.case
    summary: NequIP, trained on energies and forces.
    for_use: training
    default_cells: *with_own_compile
    sizes:
      small: {}
      large:  # NequIP on revised MD17
        probes: first_order
        atoms: 48
        features: 64
        l_max: 2
        layers: 3
  per_sample_vmap:
    _target_: gradgauge.models.per_sample_vmap.case
    summary: Per-sample gradients of a classifier, by torch.func.
    for_use: per-sample
    default_cells: &without_backward
      [eager, jit_script, jit_trace, aot_eager, inductor, inductor_traced_autograd, aot_inductor, make_fx_inductor, joint_inductor]
    sizes:
      small: {}
      large:  # DP-SGD's network for MNIST
        probes: first_order
        samples: 128
        features: 60
        width: 1000
  per_sample_opacus:
    _target_: gradgauge.models.per_sample_opacus.case
    summary: Per-sample gradients of the same classifier, by the hooks of Opacus.
    for_use: per-sample
    default_cells: *without_backward
    sizes:
      small: {}
      large:  # DP-SGD's network for MNIST
        probes: first_order
        samples: 128
        features: 60
        width: 1000
