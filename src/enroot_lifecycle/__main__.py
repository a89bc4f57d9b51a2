from enroot_lifecycle.cli.main import main

main()
