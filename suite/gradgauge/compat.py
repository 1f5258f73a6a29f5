# Never imported: the package compat/ takes its place. joint/autograd/disk.py still reads this path.
# Delete it once that file hashes compat/ and COMPILER_FOLDERS in joint/ir/lines.py names "compat".
