"""One store for all that is made once and then only read: images, package sets, bases, captures.

layers      how a layer is made, held, pinned and removed
kinds       the table of what is stored, where, and for how long
collection  lists the layers, and removes those that nothing needs
"""
