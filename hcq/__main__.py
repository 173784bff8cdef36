import sys

from hcq.cli import main

sys.exit(main())
