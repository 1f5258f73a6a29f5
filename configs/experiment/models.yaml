# @package _global_
# Real models from their own libraries, which come with: pip install "gradgauge[models]"
timeout: 1800
inline_scenarios:
  bert:
    _target_: gradgauge.models.bert.case
    default_cells: &plain
      eager: [first_order]
      aot_eager: [first_order]
      inductor: [first_order]
      joint_inductor: [first_order]
  llama_lora:
    _target_: gradgauge.models.llama_lora.case
    default_cells: *plain
  mamba:
    _target_: gradgauge.models.mamba.case
    default_cells: *plain
  mixtral:
    _target_: gradgauge.models.mixtral.case
    default_cells: *plain
  resnet:
    _target_: gradgauge.models.resnet.case
    default_cells: *plain
  vit:
    _target_: gradgauge.models.vit.case
    default_cells: *plain
  pyg_gat:
    _target_: gradgauge.models.pyg_gat.case
    default_cells: *plain
  neural_ode:
    _target_: gradgauge.models.neural_ode.case
    default_cells: *plain
  per_sample_vmap:
    _target_: gradgauge.models.per_sample_vmap.case
    default_cells: *plain
  mace:
    _target_: gradgauge.models.mace.case
    default_cells: &with_inner_gradient
      <<: *plain
      inductor_traced_autograd: [first_order]
  torchani:
    _target_: gradgauge.models.torchani.case
    default_cells: *with_inner_gradient
  pyg_schnet:
    _target_: gradgauge.models.pyg_schnet.case
    default_cells: *with_inner_gradient
  deepxde_pinn:
    _target_: gradgauge.models.deepxde_pinn.case
    default_cells: *with_inner_gradient
  maml:
    _target_: gradgauge.models.maml.case
    default_cells: *with_inner_gradient
  gradient_penalty:
    _target_: gradgauge.models.gradient_penalty.case
    default_cells: *with_inner_gradient
  per_sample_opacus:
    _target_: gradgauge.models.per_sample_opacus.case
    default_cells: *with_inner_gradient
