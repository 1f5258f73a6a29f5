- backend: aot_eager
  probe: first_order
  verdict: wrong
  call: step 1, as in the watched run
  reason: 'On call 1 (step 1, as in the watched run), the gradient for bias is off
    by 50%: 2.39997 at [1], where eager has 4.79993.'
