import gc
import sys

# Steps wait for these two, so they do not load the command line.
if sys.argv[1:3] == ["importer", "--"]:
    # Its imports hold no garbage, and would be searched again at the exit.
    gc.disable()
    from enroot_lifecycle.job import pyxis_importer

    gc.freeze()
    gc.enable()
    pyxis_importer.main(*sys.argv[3:7])
elif sys.argv[1:3] == ["pack", "--"]:
    from enroot_lifecycle.job import save

    save.main(*sys.argv[3:])
else:
    from enroot_lifecycle.cli.main import main

    main()
