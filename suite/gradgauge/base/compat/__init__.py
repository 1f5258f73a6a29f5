"""The private names of torch that more than one folder may use, with one module for each subsystem.

Callers write `compat.NAME`. Importing never fails on a name that torch has lost: see `names.private`.
Each name has a contract in `contracts/`, and `require` turns off a feature whose contract fails.
"""

from gradgauge.base.compat.autograd import *
from gradgauge.base.compat.dispatcher import *
from gradgauge.base.compat.dynamo import *
from gradgauge.base.compat.fake_tensors import *
from gradgauge.base.compat.features import *
from gradgauge.base.compat.functorch import *
from gradgauge.base.compat.graph_caches import *
from gradgauge.base.compat.inductor import *
from gradgauge.base.compat.messages import *
from gradgauge.base.compat.modules import *
from gradgauge.base.compat.names import *
from gradgauge.base.compat.sizes import *
from gradgauge.base.compat.surroundings import *
from gradgauge.base.compat.tensors import *
from gradgauge.base.compat.torchscript import *
