"""The differential fuzzer: `ci/nox -s fuzz -- --models 3000`.

`layers` makes random layers, `programs` joins them into models and shrinks those, and `oracle`
compares eager PyTorch, the reference, the C on the host and on QEMU, and TOSA.
"""
