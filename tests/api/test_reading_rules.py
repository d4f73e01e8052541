"""The tables of rules by which stored runs keep their behaviour."""

from pipetrain.api.reading import reading_as
from pipetrain.toolkit import ReadingRule


class TextRule(ReadingRule):
    STRIP = 2, "Texts are stripped."
    LOWERCASE = 3, "Texts are lowercased."


def test_a_run_follows_the_rules_up_to_the_version_that_it_began_with():
    def followed():
        return [rule for rule in TextRule if rule.applies()]

    assert followed() == [TextRule.STRIP, TextRule.LOWERCASE]
    with reading_as({"reading_version": 2}):
        assert followed() == [TextRule.STRIP]
    with reading_as({}):
        assert followed() == []


def test_a_given_version_overrides_that_of_the_current_run():
    assert not TextRule.LOWERCASE.applies(2)
    with reading_as({"reading_version": 1}):
        assert TextRule.LOWERCASE.applies(3)
