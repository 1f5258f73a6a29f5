// Energy, forces and stress from the file that molecular_dynamics.py exports, with no Python.
//
//   TORCH=$(python -c "import torch; print(torch.__path__[0])")
//   c++ -std=c++20 forces.cpp -o forces -I$TORCH/include -L$TORCH/lib -Wl,-rpath,$TORCH/lib -ltorch_cpu -lc10
//   ./forces argon.pt2 < structure.txt
//
// The structure is the nine numbers of the cell, and then an atomic number and a position for each atom.
// The atoms must lie in the cell, and the cell must be at least as wide as the cutoff.

#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iomanip>
#include <iostream>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "Usage: forces MODEL.pt2 < STRUCTURE\n";
    return 2;
  }
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  const double cutoff = std::stod(model.get_metadata().at("cutoff"));

  std::vector<float> sides(9), coordinates;
  std::vector<int64_t> numbers;
  for (float& value : sides) std::cin >> value;
  float x, y, z;
  for (int64_t number; std::cin >> number >> x >> y >> z;) {
    numbers.push_back(number);
    coordinates.insert(coordinates.end(), {x, y, z});
  }
  const auto cell = at::tensor(sides).view({3, 3});
  const auto positions = at::tensor(coordinates).view({-1, 3});

  // Every pair of atoms, in this cell and in the 26 around it.
  const auto steps = at::arange(-1, 2, at::kFloat);
  const auto images = at::cartesian_prod({steps, steps, steps});
  const auto offsets = positions - positions.unsqueeze(1) + images.mm(cell).view({-1, 1, 1, 3});
  const auto distances = offsets.norm(2, -1);
  const auto pairs = distances.lt(cutoff).logical_and(distances.gt(0)).nonzero().t();
  const auto edges = pairs.slice(0, 1).contiguous();
  const auto shifts = images.index_select(0, pairs[0]);

  const auto results = model.run({positions, at::tensor(numbers), edges, shifts, cell});
  const char* names[] = {"energy", "forces", "stress"};
  for (int place = 0; place < 3; ++place) {
    std::cout << names[place] << std::setprecision(9);
    const auto values = results.at(place).flatten();
    for (int64_t n = 0; n < values.numel(); ++n) std::cout << ' ' << values[n].item<float>();
    std::cout << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
