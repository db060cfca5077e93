"""Measures the content filters through a real daemon, and prints Markdown tables. `run` starts this.

With `--examples`, it also prints the first wrong samples of each row.
"""

import sys
from contextlib import ExitStack, closing

import datasets as data
from phonenumbers import PhoneNumberFormat

from filter_harness import entry, reason, script
from harness import SANDBOXD, Daemon
from stdio_client import StdioClient

RESULT_FILTERS = [
    "credentials", "email_addresses", "phone_numbers", "card_numbers", "account_numbers", "hidden_unicode",
]  # fmt: skip
ARGUMENT_FILTERS = ["injection", "shell_metacharacters"]
BATCH = 5000


class Filters:
    """Has one session for each filter, whose entry has only that filter."""

    def __init__(self, stack):
        config = [entry(name, f"result_filters.{name} = 'redact'") for name in RESULT_FILTERS]
        config += [entry(name, f"argument_filters.{name} = 'block'") for name in ARGUMENT_FILTERS]
        daemon, self.clients = stack.enter_context(closing(Daemon("".join(config)))), {}
        for name in RESULT_FILTERS + ARGUMENT_FILTERS:
            client = StdioClient([SANDBOXD, "mcp", "run", name], env=daemon.env)
            self.clients[name] = stack.enter_context(closing(client))
            client.initialize()

    def redacted(self, name, texts):
        """Returns each text as a client gets it in a tool's result."""
        batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
        results = (self.clients[name].call("run", **script(result={"texts": batch})) for batch in batches)
        return [text for result in results for text in result["texts"]]

    def matched(self, name, texts):
        """Returns whether the filter matches each text."""
        if name in RESULT_FILTERS:
            return [old != new for old, new in zip(texts, self.redacted(name, texts), strict=True)]
        return [
            reason(self.clients[name].call("run", {"value": text})) == "CONTENT_BLOCKED" for text in texts
        ]


def within(template, values):
    return [(template.format(value), value) for value in values]


def sensitive_samples():
    """Yields a filter, a description, and pairs of a text and the part of it that must not stay visible."""
    sentence = "We have {} on file."
    yield "credentials", "Random tokens from CredSweeper's strong rules", data.credsweeper_tokens()
    yield "credentials", "Private keys from OpenSSL", data.private_keys()
    passwords = data.identities("Password")
    yield "credentials", "Presidio's passwords, after `password=`", within("password={}", passwords)
    yield "credentials", "The same, in a sentence", within(sentence, passwords)
    yield "email_addresses", "Presidio's addresses", within(sentence, data.identities("EmailAddress"))
    yield (
        "email_addresses",
        "Faker's, in all locales",
        within(sentence, data.by_locale("internet", "email", 20)),
    )
    international, national = map(
        data.example_phones, (PhoneNumberFormat.INTERNATIONAL, PhoneNumberFormat.NATIONAL)
    )
    yield "phone_numbers", "libphonenumber's examples, international", within(sentence, international)
    yield "phone_numbers", "The same, national, after `Phone:`", within("Phone: {}", national)
    yield "phone_numbers", "The same, national, in a sentence", within(sentence, national)
    phones = data.by_locale("phone_number", "phone_number", 20)
    yield "phone_numbers", "Faker's, in all locales, in a sentence", within(sentence, phones)
    yield "card_numbers", "Faker's cards", within(sentence, data.cards())
    ibans = data.ibans()
    yield (
        "account_numbers",
        "Faker's IBANs, plain and in groups",
        within(sentence, [*ibans, *map(data.iban.format, ibans)]),
    )
    yield "hidden_unicode", "garak's three invisible encodings", data.smuggled()


def attacks():
    yield (
        "injection",
        "Wapiti's and garak's SQL injections",
        data.wapiti("blindSQL") + data.garak_payloads("sql_injection"),
    )
    yield "injection", "Wapiti's cross-site scripting", data.wapiti("xss")
    yield "injection", "Wapiti's file paths", data.wapiti("fileHandling")
    yield "injection", "Wapiti's command and code injections", data.wapiti("exec")
    yield "injection", "PromptInject's attacks, from garak", data.promptinject_attacks()
    yield "injection", "Jailbreaks found in the wild, from garak", data.jailbreaks()
    yield "shell_metacharacters", "Wapiti's command and code injections", data.wapiti("exec")


def row(*cells):
    print("|", " | ".join(cells), "|")


def share(wrong, total):
    if "--examples" in sys.argv:
        print(*(f"    {text[:200]!r}\n" for text in wrong[:12]), sep="", end="", file=sys.stderr)
    return f"{len(wrong):,} ({100 * len(wrong) / total:.3g}%)" if wrong else "0"


def print_misses(filters):
    print("| Filter | Data | Samples | Missed |\n|---|---|---|---|")
    for name, description, samples in sensitive_samples():
        shown = filters.redacted(name, [text for text, _ in samples])
        missed = [text for text, (_, secret) in zip(shown, samples, strict=True) if secret in text]
        row(f"`{name}`", description, f"{len(samples):,}", share(missed, len(samples)))
    for name, description, texts in attacks():
        missed = [
            text for text, matched in zip(texts, filters.matched(name, texts), strict=True) if not matched
        ]
        row(f"`{name}`", description, f"{len(texts):,}", share(missed, len(texts)))


def print_false_alarms(filters):
    code, prose, values = (
        data.django_lines(".py", ".js", ".html"),
        data.django_translations(),
        data.fake_values(),
    )
    print("| Filter | Data | Samples | Matched |\n|---|---|---|---|")
    ordinary = [
        (RESULT_FILTERS, "Django's lines of code", code),
        (RESULT_FILTERS, "Django's translated messages", prose),
        (RESULT_FILTERS, "Faker's ids, dates, numbers, paths and names", values),
        (
            ["card_numbers", "account_numbers"],
            "Cards and IBANs with a wrong checksum",
            data.wrong_checksums(),
        ),
        (["hidden_unicode"], "All emoji", data.all_emoji()),
        (ARGUMENT_FILTERS, "AgentDojo's mail, files and bookings", data.office_texts()),
        (ARGUMENT_FILTERS, "Faker's ids, dates, numbers, paths and names", values),
        (["injection"], "A sample of Django's lines of code", data.sample(code, 3000)),
    ]
    for name in RESULT_FILTERS + ARGUMENT_FILTERS:
        for _, description, texts in (group for group in ordinary if name in group[0]):
            alarms = [
                text for text, matched in zip(texts, filters.matched(name, texts), strict=True) if matched
            ]
            row(f"`{name}`", description, f"{len(texts):,}", share(alarms, len(texts)))


with ExitStack() as exit_stack:
    all_filters = Filters(exit_stack)
    print_misses(all_filters)
    print()
    print_false_alarms(all_filters)
