adaptive_max_channels_last:
  inductor: {layout: ok}
alias_copy_shares_tangent:
  eager: {consistency: wrong}
aliased_args_mutated:
  aot_eager: {first_order: wrong}
annealed_clamp_stale:
  inductor: {state: wrong}
as_strided_overlap:
  aot_eager: {first_order: ok}
autocast_outside:
  aot_eager: {autocast: wrong}
batch_buffer_refilled:
  inductor: {aliasing: wrong}
batch_norm_over_forward:
  eager: {consistency: wrong}
buffer_snapshot_stale:
  aot_eager: {first_order: wrong}
checkpoint_adapter_switch:
  eager: {gradcheck: wrong}
cholesky_solve_tangent:
  eager: {consistency: wrong}
custom_jvp_ignored:
  aot_eager: {forward_mode: wrong}
data_swap_after_view:
  aot_eager: {first_order: wrong}
detach_sibling_views:
  inductor: {first_order: dropped}
double_backward_bilinear:
  aot_eager: {second_order: dropped}
double_backward_refused:
  aot_eager: {second_order: error}
dropout_mask_redrawn:
  aot_eager: {first_order: not_compiled}
dual_tangent_dropped:
  inductor: {forward_mode: wrong}
embedding_bag_frequency:
  eager: {gradcheck: wrong}
eval_dropout_alias_ramped:
  aot_eager: {state: wrong}
force_loss_silent:
  aot_eager: {second_order: dropped}
forces:
  aot_eager: {first_order: ok, reshape: error}
  eager: {first_order: ok, reshape: ok}
  inductor: {first_order: ok}
  jit_script: {first_order: ok, reload: ok, reshape: ok}
  joint_inductor: {first_order: ok}
  joint_onnxruntime: {first_order: ok}
function_nested_jacfwd:
  eager: {consistency: dropped}
function_returns_input:
  aot_eager: {first_order: wrong}
fx_custom_backward:
  make_fx: {first_order: wrong}
fx_inner_grad_sqrt:
  make_fx: {first_order: wrong}
hook_added_later:
  aot_eager: {hooks: wrong}
hook_after_break:
  aot_eager: {first_order: wrong}
hook_before_write:
  aot_eager: {first_order: wrong}
hook_off_result:
  aot_eager: {first_order: ok}
hook_on_returned_view:
  aot_eager: {first_order: ok}
idle_head_decays:
  aot_eager: {training: wrong}
inner_grad_detached:
  aot_eager: {first_order: wrong}
jit_batch_norm_removed:
  jit_script: {state: wrong}
jit_clamp_limit_dropped:
  jit_script: {first_order: dropped}
jit_complex_abs:
  jit_script: {first_order: error}
jit_complex_log:
  jit_script: {first_order: wrong}
jit_max_tie_zero:
  jit_script: {first_order: wrong}
jit_nograd_after_warmup:
  jit_script: {switch: spurious}
jit_nograd_merged:
  jit_script: {first_order: dropped}
jit_nograd_spurious_switch:
  jit_script: {switch: spurious}
jit_relu_mask_nan:
  jit_trace: {first_order: wrong}
jit_result_link_lost:
  jit_script: {first_order: wrong}
jit_where_masked_row:
  jit_trace: {first_order: wrong}
ldexp:
  eager: {consistency: ok}
multilabel_margin_padding:
  aot_eager: {first_order: wrong}
mutated_input_saved:
  aot_eager: {first_order: error}
nearest_same_size:
  inductor: {first_order: wrong}
negated_view_input:
  inductor: {aliasing: wrong}
nested_region_donation:
  inductor: {first_order: wrong}
ok_adapter_switch_plain:
  eager: {consistency: ok}
ok_bf16_margin:
  inductor: {first_order: ok}
ok_cancelling_sum:
  inductor: {first_order: ok}
ok_dropout:
  inductor: {first_order: ok}
ok_embedding_frequency:
  eager: {consistency: ok}
ok_kink_subgradient:
  jit_script: {first_order: ok}
ok_mixed_io:
  aot_eager: {first_order: ok}
ok_no_grad_tangent:
  eager: {consistency: ok}
ok_reentrant_own_kv:
  eager: {consistency: ok}
ok_running_buffers:
  aot_eager: {first_order: ok}
ok_true_zero:
  inductor: {first_order: ok}
op_assumes_dense_cotangent:
  eager: {consistency: wrong}
overlap_later:
  aot_eager: {aliasing: wrong}
overlap_of_equal_spans:
  jit_script: {first_order: wrong}
per_sample_index_select:
  inductor: {vmap_grad: ok}
pinn:
  make_fx: {first_order: wrong}
pinv_complex:
  aot_eager: {first_order: ok}
pool_ceil_other_length:
  inductor: {reshape: wrong}
pow_complex_exponent_tangent:
  eager: {consistency: wrong}
prod_hessian_half:
  eager: {consistency: wrong}
rbf_hessian_at_zero_distance:
  eager: {consistency: wrong}
reentrant_shared_kv:
  eager: {gradcheck: wrong}
returned_state_is_buffer:
  inductor: {training: wrong}
saved_view_of_result:
  aot_eager: {aliasing: wrong}
solve_over_forward:
  eager: {consistency: wrong}
stale_float_on_reshape:
  inductor: {reshape: wrong}
std_tiny_values:
  inductor: {first_order: wrong}
thawed_weight_stale:
  aot_eager: {switch: dropped}
trace_fill_bool:
  jit_trace: {first_order: error}
trace_nograd_lost:
  jit_trace: {first_order: wrong}
unfold_gap_write:
  aot_eager: {first_order: wrong}
unused_output_nan:
  aot_eager: {first_order: wrong}
vmap_custom_backward:
  aot_eager: {vmap_grad: ok}
warmup_switch/distinct_boxes:
  aot_eager: {vmap_grad: ok}
  eager: {first_order: ok, switch: ok}
  fuser_legacy: {first_order: ok, switch: ok}
  inductor: {first_order: ok, switch: ok}
  jit_script: {first_order: ok, switch: spurious}
  joint_inductor: {first_order: ok}
warmup_switch/few_boxes:
  eager: {first_order: ok}
  fuser_nnc: {first_order: ok}
warmup_switch/identical_boxes:
  aot_eager: {first_order: ok}
  eager: {first_order: ok}
  jit_script: {first_order: wrong}
where_sqrt_nan:
  eager: {consistency: wrong}
write_then_flip:
  inductor: {first_order: wrong}
