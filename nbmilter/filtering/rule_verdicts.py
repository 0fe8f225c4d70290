"""Applies the administrator's rules to a scan result. No I/O."""

from msgspec.structs import replace

from nbmilter.classifier.evidence import Adjustment, apply_adjustments
from nbmilter.classifier.model import Model
from nbmilter.config.root import Settings
from nbmilter.config.rules import CustomRule
from nbmilter.filtering.access_lists import DNS_FAILURE_RESTRICTION
from nbmilter.filtering.custom_rules import RuleMatcher, iter_rule_adjustments, select_action_rule
from nbmilter.filtering.scan_result import (
    BLOCKING_ACTIONS,
    MODEL_RULES,
    Rule,
    ScanResult,
)


def apply_custom_rules(
    settings: Settings, model: Model, result: ScanResult, matcher: RuleMatcher
) -> ScanResult:
    matches = matcher.find_matches(settings.rules)
    action_rule = select_action_rule(matches)
    is_blocking = action_rule and action_rule.action in BLOCKING_ACTIONS
    if action_rule and (is_blocking or result.rule in MODEL_RULES):
        return replace(
            _add_rule_points(settings, model, result, matches),
            rule=Rule.RULE,
            reason=f"rule {action_rule.name}",
            quarantine_restriction="",
            recipient_verdicts=frozendict(),
            action=action_rule.action,
        )
    if matches and result.rule in MODEL_RULES:
        verdicts = {
            recipient: _add_rule_points(
                settings, model, result.apply_verdict(verdict), matches
            ).verdict
            for recipient, verdict in result.recipient_verdicts.items()
        }
        result = replace(
            _add_rule_points(settings, model, result, matches), recipient_verdicts=verdicts
        )
    if matcher.has_dns_failure and result.rule not in (Rule.DENIED, Rule.GTUBE):
        result = replace(result, quarantine_restriction=DNS_FAILURE_RESTRICTION)
    return result


def _add_rule_points(
    settings: Settings, model: Model, result: ScanResult, matches: list[CustomRule]
) -> ScanResult:
    adjustments = result.adjustments
    if result.rule not in MODEL_RULES:
        model_score = model.metadata.calibration.compute_score(result.log_odds)
        points = round(result.score - model_score * model.is_ready, 1)
        adjustments = (Adjustment(result.rule.value, points, result.reason),)
    elif not model.is_ready:
        reason = f"rule {', '.join(str(rule.name) for rule in matches)}"
        result = replace(result, rule=Rule.RULE, reason=reason)
    rule_adjustments = tuple(iter_rule_adjustments(settings, matches, result.score))
    # The restrictions distrust the model, not points that quarantine without it.
    restriction = result.quarantine_restriction
    points = sum(rule.score or 0 for rule in matches)
    min_points = (model.is_ready and settings.thresholds.quarantine) or 0.1
    if points >= min_points and restriction != DNS_FAILURE_RESTRICTION:
        restriction = ""
    return replace(
        result,
        score=abs(apply_adjustments(result.score, rule_adjustments)),  # Never -0.0.
        quarantine_restriction=restriction,
        adjustments=adjustments + rule_adjustments,
    )
