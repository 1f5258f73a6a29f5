import sys

from gradgauge.cli import main

sys.exit(main())
