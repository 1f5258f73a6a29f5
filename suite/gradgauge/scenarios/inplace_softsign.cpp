// Softsign in place, as an op that TorchScript can save. See inplace_softsign.py.
#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Softsign : torch::autograd::Function<Softsign> {
  static at::Tensor forward(AutogradContext* context, at::Tensor x) {
    x.div_(x.abs().add_(1));
    context->mark_dirty({x});
    context->save_for_backward({x});
    return x;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const at::Tensor y = context->get_saved_variables()[0];
    return {gradients[0].mul(y.abs().neg().add(1).square())};
  }
};

TORCH_LIBRARY(gradgauge_cpp, library) {
  library.def(
      "softsign_(Tensor(a!) x) -> Tensor(a!)",
      [](at::Tensor x) { return Softsign::apply(x); },
      {at::Tag::pt2_compliant_tag});
}
