"""A real wrong result on the CPU, repaired by one import. Try it with BIGSAFE_MODE=off."""

import torch

import bigsafe

x = torch.empty_strided((2,), (2**32,), dtype=torch.uint8)  # Only two pages are ever touched.
x[0], x[1] = 1, 2

print("cummax:", x.cummax(0).values.tolist())
for event in bigsafe.events():
    print(event.action, event.op, "because of its", event.quantity)
