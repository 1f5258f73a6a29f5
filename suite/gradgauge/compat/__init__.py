"""The private names of torch that more than one folder may use, with one module for each subsystem.

Callers write `compat.NAME`. Importing never fails on a name that torch has lost: see `names.private`.
Each name has a contract in `contracts/`, and `require` turns off a feature whose contract fails.
"""

from gradgauge.compat.autograd import *
from gradgauge.compat.dispatcher import *
from gradgauge.compat.dynamo import *
from gradgauge.compat.fake_tensors import *
from gradgauge.compat.features import *
from gradgauge.compat.functorch import *
from gradgauge.compat.graph_caches import *
from gradgauge.compat.inductor import *
from gradgauge.compat.modules import *
from gradgauge.compat.names import *
from gradgauge.compat.sizes import *
from gradgauge.compat.surroundings import *
from gradgauge.compat.tensors import *
from gradgauge.compat.torchscript import *
