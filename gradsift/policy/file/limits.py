"""Bounds far above any real policy, so that a wrong or runaway one is refused at once."""

#: A file's bytes, and also its characters once every YAML alias is written out.
MAX_SIZE = 1_000_000
#: Lists and mappings within one another. A rule's list of layers is the fourth.
MAX_DEPTH = 20
MAX_RULES = 1000
#: In all rules together: layer names, and those of them that have a `*`.
MAX_NAMES = 20_000
MAX_WILDCARDS = 1000
MAX_NAME_LENGTH = 500
#: The longest run that a policy's saving is predicted for.
MAX_STEPS = 10**12

TOO_LARGE = f"over {MAX_SIZE // 10**6} MB, too large for a policy"
TOO_DEEP = f"it is nested over {MAX_DEPTH} levels deep; a policy needs 4, so check the brackets"
