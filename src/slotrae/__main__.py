from slotrae.cli import main

main()
