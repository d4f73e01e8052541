"""What this plugin does differently for runs that an earlier release began."""

from pipetrain.toolkit import ReadingRule


class LanguageModelRule(ReadingRule):
    """Each rule says what holds from its reading version on."""

    CHAT_FORMATS = 3, "Chats are read in more formats, and templates get a fixed date."
    CHAT_CHECKS = 3, "Chat templates are checked and extended, and no chat is cut unasked."
    DROP_REPEATED_END = 3, "The end of a text is left out if it repeats an earlier passage."
