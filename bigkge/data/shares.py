"""The shares of a graph that go to valid and test."""

from numbers import Real

from bigkge.errors import UserError

DEFAULT_SHARE = 0.05


def check_shares(valid: float, test: float) -> None:
    for flag, share in (("--valid", valid), ("--test", test)):
        if not isinstance(share, Real) or not 0 <= share < 1:
            raise UserError(f"{flag} is a share of the triples, from 0 to below 1, such as 0.05; got {share!r}")
    if valid + test >= 1:
        raise UserError(f"--valid {valid} and --test {test} leave no triples for train; lower them")
