# @package _global_
# Known faults, and controls that only look like faults. `report` is the public report, where one is known.
timing: false
inline_scenarios:
  adaptive_max_channels_last:
    _target_: gradgauge.corpus.adaptive_max_channels_last.case
    default_cells: {inductor: [layout]}
    report: https://github.com/pytorch/pytorch/issues/197888
    keeps_dtype: true
  alias_copy_shares_tangent:
    _target_: gradgauge.corpus.alias_copy_shares_tangent.case
    default_cells: {eager: [consistency]}
    keeps_dtype: true
  aliased_args_mutated:
    _target_: gradgauge.corpus.aliased_args_mutated.case
    default_cells: {aot_eager: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/198095
    keeps_dtype: true
  annealed_clamp_stale:
    _target_: gradgauge.corpus.annealed_clamp_stale.case
    default_cells: {inductor: [state]}
    report: https://github.com/pytorch/pytorch/issues/194976
    keeps_dtype: true
  as_strided_overlap:
    _target_: gradgauge.corpus.as_strided_overlap.case
    default_cells: {aot_eager: [first_order]}
    keeps_dtype: true
  autocast_outside:
    _target_: gradgauge.corpus.autocast_outside.case
    default_cells: {aot_eager: [autocast]}
    report: https://github.com/pytorch/pytorch/issues/153044
    keeps_dtype: true
  batch_buffer_refilled:
    _target_: gradgauge.corpus.batch_buffer_refilled.case
    default_cells: {inductor: [aliasing]}
    report: https://github.com/pytorch/pytorch/issues/197887
    keeps_dtype: true
  batch_norm_over_forward:
    _target_: gradgauge.corpus.batch_norm_over_forward.case
    default_cells: {eager: [consistency]}
    report: https://github.com/pytorch/pytorch/issues/198017
    keeps_dtype: true
  buffer_snapshot_stale:
    _target_: gradgauge.corpus.buffer_snapshot_stale.case
    default_cells: {aot_eager: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/197039
    keeps_dtype: true
  checkpoint_adapter_switch:
    _target_: gradgauge.corpus.checkpoint_adapter_switch.case
    default_cells: {eager: [gradcheck]}
    report: https://github.com/huggingface/peft/issues/2832
    keeps_dtype: true
  cholesky_solve_tangent:
    _target_: gradgauge.corpus.cholesky_solve_tangent.case
    default_cells: {eager: [consistency]}
    report: https://github.com/pytorch/pytorch/issues/196694
    keeps_dtype: true
  custom_jvp_ignored:
    _target_: gradgauge.corpus.custom_jvp_ignored.case
    default_cells: {aot_eager: [forward_mode]}
    report: https://github.com/pytorch/pytorch/issues/192985
    keeps_dtype: true
  data_swap_after_view:
    _target_: gradgauge.corpus.data_swap_after_view.case
    default_cells: {aot_eager: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/94773
    keeps_dtype: true
  detach_sibling_views:
    _target_: gradgauge.corpus.detach_sibling_views.case
    default_cells: {inductor: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/194479
    keeps_dtype: true
  double_backward_bilinear:
    _target_: gradgauge.corpus.double_backward_bilinear.case
    default_cells: {aot_eager: [second_order]}
    report: https://github.com/pytorch/pytorch/issues/181581
    keeps_dtype: true
  double_backward_refused:
    _target_: gradgauge.corpus.double_backward_refused.case
    default_cells: {aot_eager: [second_order]}
    report: https://github.com/pytorch/pytorch/issues/91469
    keeps_dtype: true
  dropout_mask_redrawn:
    _target_: gradgauge.corpus.dropout_mask_redrawn.case
    default_cells: {aot_eager: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/190758
    keeps_dtype: true
  dual_tangent_dropped:
    _target_: gradgauge.corpus.dual_tangent_dropped.case
    default_cells: {inductor: [forward_mode]}
    report: https://github.com/pytorch/pytorch/issues/187284
    keeps_dtype: true
  embedding_bag_frequency:
    _target_: gradgauge.corpus.embedding_bag_frequency.case
    default_cells: {eager: [gradcheck]}
    report: https://github.com/pytorch/pytorch/issues/190063
    keeps_dtype: true
  eval_dropout_alias_ramped:
    _target_: gradgauge.corpus.eval_dropout_alias_ramped.case
    default_cells: {aot_eager: [state]}
    report: https://github.com/pytorch/pytorch/issues/195422
    keeps_dtype: true
  force_loss_silent:
    _target_: gradgauge.corpus.force_loss_silent.case
    default_cells: {aot_eager: [second_order]}
    keeps_dtype: true
  function_nested_jacfwd:
    _target_: gradgauge.corpus.function_nested_jacfwd.case
    default_cells: {eager: [consistency]}
    report: https://github.com/pytorch/pytorch/issues/197867
    keeps_dtype: true
  function_returns_input:
    _target_: gradgauge.corpus.function_returns_input.case
    default_cells: {aot_eager: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/102970
    keeps_dtype: true
  fx_custom_backward:
    _target_: gradgauge.corpus.fx_custom_backward.case
    default_cells: {make_fx: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/106388
    keeps_dtype: true
  fx_inner_grad_sqrt:
    _target_: gradgauge.corpus.fx_inner_grad_sqrt.case
    default_cells: {make_fx: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/175477
    keeps_dtype: true
  hook_added_later:
    _target_: gradgauge.corpus.hook_added_later.case
    default_cells: {aot_eager: [hooks]}
    report: https://github.com/pytorch/pytorch/issues/117265
    keeps_dtype: true
  hook_after_break:
    _target_: gradgauge.corpus.hook_after_break.case
    default_cells: {aot_eager: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/91468
    keeps_dtype: true
  hook_before_write:
    _target_: gradgauge.corpus.hook_before_write.case
    default_cells: {aot_eager: [first_order]}
    keeps_dtype: true
  hook_off_result:
    _target_: gradgauge.corpus.hook_off_result.case
    default_cells: {aot_eager: [first_order]}
    keeps_dtype: true
  hook_on_returned_view:
    _target_: gradgauge.corpus.hook_on_returned_view.case
    default_cells: {aot_eager: [first_order]}
    keeps_dtype: true
  idle_head_decays:
    _target_: gradgauge.corpus.idle_head_decays.case
    default_cells: {aot_eager: [training]}
    report: https://github.com/pytorch/pytorch/issues/131794
    keeps_dtype: true
  inner_grad_detached:
    _target_: gradgauge.corpus.inner_grad_detached.case
    default_cells: {aot_eager: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/181581
    keeps_dtype: true
  jit_batch_norm_removed:
    _target_: gradgauge.corpus.jit_batch_norm_removed.case
    default_cells: {jit_script: [state]}
    report: https://github.com/pytorch/pytorch/issues/13402
    keeps_dtype: true
  jit_clamp_limit_dropped:
    _target_: gradgauge.corpus.jit_clamp_limit_dropped.case
    default_cells: {jit_script: [first_order]}
    keeps_dtype: true
  jit_complex_abs:
    _target_: gradgauge.corpus.jit_complex_abs.case
    default_cells: {jit_script: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/90885
    keeps_dtype: true
  jit_complex_log:
    _target_: gradgauge.corpus.jit_complex_log.case
    default_cells: {jit_script: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/140101
    keeps_dtype: true
  jit_max_tie_zero:
    _target_: gradgauge.corpus.jit_max_tie_zero.case
    default_cells: {jit_script: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/82635
    keeps_dtype: true
  jit_nograd_after_warmup:
    _target_: gradgauge.corpus.jit_nograd_after_warmup.case
    default_cells: {jit_script: [switch]}
    keeps_dtype: true
  jit_nograd_merged:
    _target_: gradgauge.corpus.jit_nograd_merged.case
    default_cells: {jit_script: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/75788
    keeps_dtype: true
  jit_nograd_spurious_switch:
    _target_: gradgauge.corpus.jit_nograd_spurious_switch.case
    default_cells: {jit_script: [switch]}
    report: https://github.com/pytorch/pytorch/issues/128261
    keeps_dtype: true
  jit_relu_mask_nan:
    _target_: gradgauge.corpus.jit_relu_mask_nan.case
    default_cells: {jit_trace: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/85877
    keeps_dtype: true
  jit_result_link_lost:
    _target_: gradgauge.corpus.jit_result_link_lost.case
    default_cells: {jit_script: [first_order]}
    keeps_dtype: true
  jit_where_masked_row:
    _target_: gradgauge.corpus.jit_where_masked_row.case
    default_cells: {jit_trace: [first_order]}
    keeps_dtype: true
  ldexp:
    _target_: gradgauge.corpus.ldexp.case
    default_cells: {eager: [consistency]}
    report: https://github.com/pytorch/pytorch/issues/187460
    keeps_dtype: true
  multilabel_margin_padding:
    _target_: gradgauge.corpus.multilabel_margin_padding.case
    default_cells: {aot_eager: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/185464
    keeps_dtype: true
  mutated_input_saved:
    _target_: gradgauge.corpus.mutated_input_saved.case
    default_cells: {aot_eager: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/185876
    keeps_dtype: true
  nearest_same_size:
    _target_: gradgauge.corpus.nearest_same_size.case
    default_cells: {inductor: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/198201
    keeps_dtype: true
  negated_view_input:
    _target_: gradgauge.corpus.negated_view_input.case
    default_cells: {inductor: [aliasing]}
    report: https://github.com/pytorch/pytorch/issues/145093
    keeps_dtype: true
  nested_region_donation:
    _target_: gradgauge.corpus.nested_region_donation.case
    default_cells: {inductor: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/193960
    keeps_dtype: true
  ok_adapter_switch_plain:
    _target_: gradgauge.corpus.ok_adapter_switch_plain.case
    default_cells: {eager: [consistency]}
    keeps_dtype: true
  ok_bf16_margin:
    _target_: gradgauge.corpus.ok_bf16_margin.case
    default_cells: {inductor: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/185517
    keeps_dtype: true
  ok_cancelling_sum:
    _target_: gradgauge.corpus.ok_cancelling_sum.case
    default_cells: {inductor: [first_order]}
    keeps_dtype: true
  ok_dropout:
    _target_: gradgauge.corpus.ok_dropout.case
    default_cells: {inductor: [first_order]}
    keeps_dtype: true
  ok_embedding_frequency:
    _target_: gradgauge.corpus.ok_embedding_frequency.case
    default_cells: {eager: [consistency]}
    keeps_dtype: true
  ok_kink_subgradient:
    _target_: gradgauge.corpus.ok_kink_subgradient.case
    default_cells: {jit_script: [first_order]}
    keeps_dtype: true
  ok_mixed_io:
    _target_: gradgauge.corpus.ok_mixed_io.case
    default_cells: {aot_eager: [first_order]}
    keeps_dtype: true
  ok_no_grad_tangent:
    _target_: gradgauge.corpus.ok_no_grad_tangent.case
    default_cells: {eager: [consistency]}
    keeps_dtype: true
  ok_reentrant_own_kv:
    _target_: gradgauge.corpus.ok_reentrant_own_kv.case
    default_cells: {eager: [consistency]}
    keeps_dtype: true
  ok_running_buffers:
    _target_: gradgauge.corpus.ok_running_buffers.case
    default_cells: {aot_eager: [first_order]}
    keeps_dtype: true
  ok_true_zero:
    _target_: gradgauge.corpus.ok_true_zero.case
    default_cells: {inductor: [first_order]}
    keeps_dtype: true
  op_assumes_dense_cotangent:
    _target_: gradgauge.corpus.op_assumes_dense_cotangent.case
    default_cells: {eager: [consistency]}
    report: https://github.com/pytorch/pytorch/issues/194719
    keeps_dtype: true
  overlap_later:
    _target_: gradgauge.corpus.overlap_later.case
    default_cells: {aot_eager: [aliasing]}
    report: https://github.com/pytorch/pytorch/issues/139789
    keeps_dtype: true
  overlap_of_equal_spans:
    _target_: gradgauge.corpus.overlap_of_equal_spans.case
    default_cells: {jit_script: [first_order]}
    keeps_dtype: true
  per_sample_index_select:
    _target_: gradgauge.corpus.per_sample_index_select.case
    default_cells: {inductor: [vmap_grad]}
    report: https://github.com/pytorch/pytorch/issues/188084
    keeps_dtype: true
  pinv_complex:
    _target_: gradgauge.corpus.pinv_complex.case
    default_cells: {aot_eager: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/197084
    keeps_dtype: true
  pool_ceil_other_length:
    _target_: gradgauge.corpus.pool_ceil_other_length.case
    default_cells: {inductor: [reshape]}
    report: https://github.com/pytorch/pytorch/issues/198119
    keeps_dtype: true
  pow_complex_exponent_tangent:
    _target_: gradgauge.corpus.pow_complex_exponent_tangent.case
    default_cells: {eager: [consistency]}
    report: https://github.com/pytorch/pytorch/issues/185639
    keeps_dtype: true
  prod_hessian_half:
    _target_: gradgauge.corpus.prod_hessian_half.case
    default_cells: {eager: [consistency]}
    report: https://github.com/pytorch/pytorch/issues/193012
    keeps_dtype: true
  rbf_hessian_at_zero_distance:
    _target_: gradgauge.corpus.rbf_hessian_at_zero_distance.case
    default_cells: {eager: [consistency]}
    report: https://github.com/pytorch/pytorch/issues/92075
    keeps_dtype: true
  reentrant_shared_kv:
    _target_: gradgauge.corpus.reentrant_shared_kv.case
    default_cells: {eager: [gradcheck]}
    report: https://github.com/unslothai/unsloth-zoo/issues/813
    keeps_dtype: true
  returned_state_is_buffer:
    _target_: gradgauge.corpus.returned_state_is_buffer.case
    default_cells: {inductor: [training]}
    report: https://github.com/pytorch/pytorch/issues/195451
    keeps_dtype: true
  saved_view_of_result:
    _target_: gradgauge.corpus.saved_view_of_result.case
    default_cells: {aot_eager: [aliasing]}
    keeps_dtype: true
  solve_over_forward:
    _target_: gradgauge.corpus.solve_over_forward.case
    default_cells: {eager: [consistency]}
    report: https://github.com/pytorch/pytorch/issues/192540
    keeps_dtype: true
  stale_float_on_reshape:
    _target_: gradgauge.corpus.stale_float_on_reshape.case
    default_cells: {inductor: [reshape]}
    report: https://github.com/pytorch/pytorch/issues/197889
    keeps_dtype: true
  std_tiny_values:
    _target_: gradgauge.corpus.std_tiny_values.case
    default_cells: {inductor: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/197089
    keeps_dtype: true
  thawed_weight_stale:
    _target_: gradgauge.corpus.thawed_weight_stale.case
    default_cells: {aot_eager: [switch]}
    keeps_dtype: true
  trace_fill_bool:
    _target_: gradgauge.corpus.trace_fill_bool.case
    default_cells: {jit_trace: [first_order]}
    keeps_dtype: true
  trace_nograd_lost:
    _target_: gradgauge.corpus.trace_nograd_lost.case
    default_cells: {jit_trace: [first_order]}
    report: https://github.com/pfnet/pytorch-pfn-extras/issues/644
    keeps_dtype: true
  unfold_gap_write:
    _target_: gradgauge.corpus.unfold_gap_write.case
    default_cells: {aot_eager: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/198102
    keeps_dtype: true
  unused_output_nan:
    _target_: gradgauge.corpus.unused_output_nan.case
    default_cells: {aot_eager: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/186355
    keeps_dtype: true
  vmap_custom_backward:
    _target_: gradgauge.corpus.vmap_custom_backward.case
    default_cells: {aot_eager: [vmap_grad]}
    report: https://github.com/pytorch/pytorch/issues/193279
    keeps_dtype: true
  where_sqrt_nan:
    _target_: gradgauge.corpus.where_sqrt_nan.case
    default_cells: {eager: [consistency]}
    report: https://github.com/pytorch/pytorch/issues/187297
    keeps_dtype: true
  write_then_flip:
    _target_: gradgauge.corpus.write_then_flip.case
    default_cells: {inductor: [first_order]}
    report: https://github.com/pytorch/pytorch/issues/198270
    keeps_dtype: true
