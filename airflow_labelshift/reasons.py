"""Why the gate did what it did. A reason is a code with figures, and only this file puts one into words."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from math import floor, log10
from string import Formatter
from typing import Any

METRIC_NAMES = {"log_loss": "log-loss", "error_rate": "error rate", "brier": "Brier score", "cost": "cost"}
_LONGEST_NAME = 60
_IF_LABEL_SHIFT = "{move} if this is label shift, but "
_UNTIL_LABELLED = (
    ".{columns} The serving model stays. A correction could save {saving}; about {labels:,} labels of this "
    "batch would show whether it does."
)
_COVARIATE_SHIFT = (
    _IF_LABEL_SHIFT
    + "a change of population that raises or lowers every score alike explains the batch about as "
    "well (the mix leads by {lead:.1f} in Pearson's statistic, and {least:.1f} is needed{owed}; a larger "
    "holdout or batch could tell)" + _UNTIL_LABELLED
)
_NEVER_PREDICTED = (
    "On the holdout the model never predicts {unseen}, out of {classes}{in_batch}, so the class mix cannot "
    "be measured. Give the gate probabilities that tell the classes apart, or a larger holdout."
)

# A figure may be another reason, or absent or None for a clause that does not apply.
WORDS = {
    "text": "{text}",
    # Verdicts.
    "too_few_rows": "The batch has {rows:,} row{rows:plural}{entities}, and the minimum is {least:,}. Check "
    "its source, or use larger batches.",
    "few_entities": ", but from so few entities that they are worth {rows:,}",
    "never_predicted": _NEVER_PREDICTED,
    "newly_predicted": _NEVER_PREDICTED,
    "predicted_in_batch": " (in the batch it predicts {classes})",
    "inseparable": "On the holdout the model does not tell class {first!r} from class {second!r} well enough "
    "to measure the mix (separation {separation:.1f}, and {min_separation:g} is needed). Label more "
    "holdout rows of those classes, merge them, or use a better model.",
    "other_shift": "No class mix explains the scores ({pvalue:p}{again}): {observed:percent} of rows fall "
    'under "{cell}" where the best mix has {fitted:percent}, so the estimate is unreliable{widened}.'
    "{columns} Check the features and the upstream data for a fault or a new class, and label a "
    "sample{serving}.",
    "given_up": "No class mix has fitted {batches} batches in a row, so the grounds for that correction are "
    "gone, and a return to the base is due.",
    "again": ", as in an earlier batch",
    "and_widened": " and its intervals are widened {factor:.1f} times",
    "correction_in_doubt": ": the serving correction may no longer fit",
    "stable": "There is no evidence that the predictions have moved since {since} ({figures}){widened}"
    "{pools}. The serving model stays.",
    "pools": "; the model cannot tell {classes} apart, so they are measured as one{more}",
    "more_pools": ", as are the classes of {count} more group{count:plural}",
    "hidden_in_pools": "No move shows, but a large one could be hidden{pools}. Label more holdout rows of "
    "those classes, or use a better model.",
    "holdout": "the holdout",
    "last_correction": "the serving model was corrected",
    "evidence": "evidence {evidence:small}, alarm at {alarm:,.0f}",
    "one_test": "{pvalue:p}, alarm at {alpha:g}",
    "widened": ", with intervals widened {factor:.1f} times because a class mix fits the scores poorly "
    "({pvalue:p})",
    "move": "Class {label!r} moved from {before:percent} to {now:percent} ({low:percent} to "
    "{high:percent}{assumes}){widened}{pools}",
    "if_label_shift": " if only the mix moved",
    "as_labels_showed": ", allowing for the error that labels have shown",
    "saving": "{share:percent} of the {metric:metric}",
    "no_gain": "{move}. A correction is not expected to lower the {metric:metric}, so the serving model "
    "stays.",
    "small_gain": "{move}. A correction would save {saving}, under the {min_gain:percent} required, so the "
    "serving model stays.",
    "unsure_gain": "{move}. A correction would save {saving}, which is within the error of that figure, so "
    "the serving model stays.",
    "thin_class": "{move}, but at that mix the holdout is worth only {worth:.0f} rows, and {least} are "
    "needed to tell it from another change. Add labelled rows of class {label!r}.",
    "unseen_source": "Class {label!r} is {source:percent} of the holdout, but the model's probabilities are "
    "those of {calibrated:percent}, and nothing shows that the holdout has the deployed mix. If it was "
    "rebalanced, a correction would do harm, so the serving model stays. Set source_prevalence to the mix "
    "that the model was deployed for.",
    "source_in_doubt": "{move}. Nothing shows that the holdout has the deployed mix, and if it was "
    "rebalanced, the serving correction now does harm. The base is the safe place to return to",
    "changed_column": "The scores have moved, but a change in the inputs could be the cause.{columns} The "
    "serving model stays. Mend the input or label a sample. If such a change is usual, leave that column out "
    "of check_columns.",
    "covariate_shift": _COVARIATE_SHIFT,
    "labels_could_tell": _COVARIATE_SHIFT,
    "moved_in_pools": "The scores have moved{pools}. Pooled classes hold too many of the rows for the mix to "
    "be told without labels. Add holdout rows of those classes, or use a better model.",
    "poor_fit": _IF_LABEL_SHIFT
    + "even the best mix misplaces {distance:percent} of the rows: too little to be a "
    "fault, too much to trust the estimate" + _UNTIL_LABELLED,
    "recent_poor_fits": _IF_LABEL_SHIFT
    + "no class mix explained {poor} of the last {batches} batch{batches:es}, "
    "and the same cause may be behind this one. A correction needs {needed} that fit in a row, and there are "
    "{sound}" + _UNTIL_LABELLED,
    "shortfall": ", with what earlier batches lacked",
    "fleeting": "{move}. A correction would save {saving} on this batch, but the mix cycles or wanders: "
    "{moves} moves like this have ended, typically after {length} batch{length:es}, too soon for a "
    "correction to pay. The serving model stays, unless this move outlasts those.",
    "left_to_labels": "{move}. By that the base model would save {saving}, but the labels decide.",
    "downside": " That assumes that only the class mix moved. If the population moved instead, it would add "
    "{share:percent} to the log-loss; about {labels:,} labels of this batch would tell which.{columns}",
    "mix_moved": "{move}. A correction should save {saving}",
    "mix_returned": "{move}. The base model fits this mix again, and returning to it should save {saving}",
    "due": "{finding}, so that is due.{stake}",
    "done": "{finding}.{stake}",
    "blocked": "{finding}, but {obstacle}.{stake}",
    "besides": "{objection} Besides, {obstacle}.",
    # Input columns.
    "columns": " Beyond what the class mix explains, {listed}.",
    "no_column": " No input column has changed on its own beyond what the class mix explains.",
    "listing": "{first}; {rest}",
    "column_missing": "{column:name} is missing in {now:percent} of rows, {way} from {before:percent}",
    "column_new": "{column:name} has values that the holdout seldom or never had in {now:percent} of rows, "
    "{way} from {before:percent}",
    "column_no_number": "{column:name} is not a finite number in {now:percent} of rows, {way} from "
    "{before:percent}",
    "column_text": '{column:name} is "{value:name}" in {now:percent} of rows, {way} from {before:percent}',
    "column_range": "{column:name} is {value} in {now:percent} of rows, {way} from {before:percent}",
    "column_frozen": "{column:name} is stuck at {value:.6g}",
    "column_constant": "{column:name} is always {value:.6g}, where it was always {before:.6g}",
    "column_larger": "{column:name} is about {factor:rough} times its usual size",
    "column_smaller": "{column:name} is about 1/{factor:rough} of its usual size",
    "column_shifted": "{column:name} is about {by:rough} {way} than its usual mean of {usual:.4g}",
    "number": "{low:.6g}",
    "any": "a number",
    "below": "below {high:.4g}",
    "above": "above {low:.4g}",
    "between": "between {low:.4g} and {high:.4g}",
    "up": "up",
    "down": "down",
    "higher": "higher",
    "lower": "lower",
    # Segments.
    "segment_quiet": "There is no evidence that it has moved.",
    "segment_moved": "Its scores have moved.",
    "segment_tiny": "It has under {least:,} independent rows, too few to tell whether it has moved.",
    "segment_new": "The holdout has no rows of it, so its mix is estimated by the other segments' scores, "
    "and there is no telling whether it has moved.",
    "segment_gone": "It has no rows in this batch.",
    "segment_move": '"{segment:name}" (class {label!r} from {before:percent} to {now:percent})',
    "moved_segments": "Of {of:,} segment{of:plural}, {count:,} moved: {listed}.",
    "in_segment": 'In the segment "{segment:name}": {first}',
    "no_rest": "There is no evidence that any segment has moved. The serving model stays.",
    "unexamined": "The holdout has too few rows of the segments that moved to tell whether a correction "
    "would help them. The serving model stays.",
    "unknown_segments": "The holdout has no rows of the segments that make up {share:percent} of this "
    "batch, so the gate cannot tell whether those have moved. Check their spelling, or add rows of them to "
    "the holdout.",
    "unwatched_segment": 'The segment "{segment:name}" has weights of its own, but the holdout has no '
    "rows of it, so the gate cannot tell whether they are still right. Add rows of it to the holdout.",
    "shares_moved": "The segments' shares changed, which takes class {label!r} from {before:percent} to "
    "{now:percent}. There is no evidence that the mix moved within them, so the serving model stays.",
    "not_an_input": "the segment is not one of the model's inputs, so any correction would change the other "
    "segments too",
    "rest_fits_poorly": "no class mix fits the other segments, and the same cause may be behind this move",
    "would_harm": 'it would add {share:percent} to the loss in the segment "{segment:name}"',
    "no_gain_overall": "over the whole batch the gain is within its own error",
    "harms_segment": '{won} But it adds {share:percent} to the loss in the segment "{segment:name}".',
    "own_weights": "{comparison} It changes the weights of {count:,} segment{count:plural}: {names}.",
    # What labels add.
    "assumption": "Of {batches} labelled batch{batches:es}, label shift held on {held} and failed on "
    "{failed}{unsettled}{error}.",
    "unsettled": ", with {batches} inconclusive",
    "usual_error": "; the label-free estimate was off by {last:.2g} points on the last{usually}",
    "on_average": ", and by {points:.2g} on average",
    "no_fair_labels": "The labels of {batches} earlier batch{batches:es} are not used, since their rows do "
    "not score like a fair sample. Label all rows or a random sample, or give sampling_probability.",
    "labels_pending": "The labels of {batches} batch{batches:es} are held back, since they cannot yet be "
    "told from labels with more to come.",
    "labels_outlast": "Labels have gone on changing after settled_after, and the gate goes by the labels.",
    "labels_stopped": "No label has come for {batches} batches, so the earlier ones no longer count. Check "
    "the source of the labels.",
    "unrelated_labels": "The scores do not predict the labels of batch {batch_id!r} at all, so nothing is "
    "learnt from them. Check that they are not inverted, or joined to the wrong rows. If they are right, the "
    "model has decayed and must be trained afresh.",
    "overruled": "{move}. A change should save {saving} if this is label shift, but on the labelled batches "
    "following the scores would have cost {regret:percent} of the log-loss, so the serving model stays.",
    "in_dispute": "{move}. The latest labels show no such move, though they may have more to come. The "
    "serving model stays until they tell.",
    "disputed": "The latest labels do not show the move that the serving correction was made for, though "
    "they may have more to come. Until they tell, the base is the safe place to return to",
    "learnt": "On {batches} labelled batch{batches:es}, a correction learnt from the labels saves {saving}",
    "harmful": "On {batches} labelled batch{batches:es} the serving correction does harm, and "
    "returning to the base saves {saving}",
    "groundless": "The labels that the serving correction was learnt from are no fair sample, have more to "
    "come, or are of batches unlike today's. The base is the safe place to return to",
    "note_repeated": "Batch {batch_id!r} has {labels:,} labels but had {rows:,} rows. Check for an export or "
    "a join that repeats them.",
    "renewal_rolled_back": "A person rolled back the last renewal, so version {version} stays the "
    "challenger. {how}",
    "after_refusal": "A person refused an earlier candidate, so version {version} stays the challenger. "
    "{how}",
    "labels_gone": "The labels on which it was to be judged are no longer in the source.",
    "borne_out": "Labels bear out {name}: on them, promoting it saves {saving}",
    "renewal_due": "Enough labels are new to train afresh, and the result is judged on the {rows:,} latest.",
    "and_then": "{first} {second}",
    "decayed": "The labels show that the model has decayed: even with the best weights its log-loss is "
    "{loss:.3g}, where the holdout gives {expected:.3g}. No correction can mend that. Train it on recent "
    "labels, as renew=True does.",
    "harmless": "The scores still fit no class mix, but labels of such batches show that the serving model "
    "does well: its log-loss is {loss:.3g}, where the holdout gives {expected:.3g}. It stays.",
    "standing": "The scores fit no class mix, as in most batches, and a person has been told. On the labels "
    "the serving model's log-loss is {loss:.3g}, where the holdout gives {expected:.3g}. It stays, and the "
    "gate goes by the labels. To regain the difference, train on recent ones, as renew=True does.",
    "labels_only": "The model is too weak for a label-free estimate, so the gate goes by the labels. They "
    "call for no change.",
    # The published recipe.
    "paper_singular": "The confusion matrix's sigma_min is {sigma_min:small}, at most delta ({delta:g}), so "
    "the weights are 1. Check whether class {first!r} or {second!r} is rare, never predicted or confused "
    "with the other.",
    "paper_stable": "The predictions do not differ from the holdout's (Kolmogorov-Smirnov {pvalue:p}, alpha "
    "{alpha:g}). The serving model stays.",
    "paper_shift": "The predictions differ from the holdout's (Kolmogorov-Smirnov {pvalue:p}, alpha "
    "{alpha:g}), and class {label!r} moved from {before:percent} to {now:percent}. The published recipe "
    "retrains on every rejection",
    "sentence": "{finding}.",
    # What stands in the way of a correction.
    "owned": "the gate {owner!r} owns the alias, so this one only reports",
    "old": "the later batch {later!r} has already been assessed, so this one changes nothing. {way_out}",
    "misdated": "batch {later!r} is dated {time}, far ahead of the others, and no earlier one may change the "
    "model. {way_out}",
    "redate": "If that batch's date is wrong, delete its MLflow run, or assess it again with the right "
    "batch_time",
    "hold_challenger": "{name} was made for this mix and waits for a person, so promote it or turn it down",
    "hold_unconfirmed": "{name} was made for this mix and waits for labels to bear it out",
    "held_challenger": "{name} was made for this mix and was then waiting for a person",
    "held_unconfirmed": "{name} was made for this mix and was then waiting for labels",
    "hold_lost": "{name} was made for this mix and did not beat the serving model, so it is not built again",
    "hold_declined": "{name} was made for this mix and was turned down, so it is not built again",
    "hold_rolled_back": "a person rolled back {name}, which was made for this mix, so it is not promoted "
    "again",
    "refused": "a person refused {name}, which was much the same. If the labels change that, reset the gate",
    "version": "version {version}",
    "of_batch": "the correction for batch {batch_id}",
    "the_return": "the return to the base",
    # Notes beside a verdict.
    "note_old": "The later batch {later!r}, dated {time}, has already been assessed. {way_out}.",
    "note_deleted": "The history leaves out {runs} deleted run(s). To count one again, use `mlflow runs "
    "restore --run-id {run_id}`.",
    "note_no_labels": "No labels have arrived at {place} yet. If some should have, check that path.",
    "note_unmatched": "No id in the labels' column {column!r}, such as {found!r}, is that of a batch which "
    "the gate assessed, such as {own!r}. They count as history, and no batch is audited. Make the column and "
    "batch_id the same.",
    "note_join": "By {id!r}, {matched:,} outcome(s) match a row{amiss}.{early}",
    "join_also": "; {first}{rest}",
    "join_unmatched": "{count:,} outcome(s) match no row",
    "join_without_id": "{count:,} outcome(s) have no id",
    "join_superseded": "{count:,} outcome(s) gave way to a later one for the same id",
    "join_disputed": "{count:,} id(s) have outcomes that disagree at one time, of which the last read is "
    "used",
    "join_repeated": "{count:,} row(s) with an outcome repeat an id, which counts once in a batch",
    "join_early": " The outcomes are taken to be of rows from before the first batch. Their ids are like "
    "{outcome!r}, and the rows' like {row!r}. If those should match, give both the same ids.",
    "note_source": "Class {label!r} is {held:percent} of the holdout, and the base is taken to be made for "
    "{source:percent}. If that is wrong, state source_prevalence.",
    "note_log_the_base": "Once a refitted version serves, its scores cannot stand in for the base's. Serving "
    "must then also run version {version} and log its scores, declared with model_version={version}. "
    "correction='adjust' needs no such thing.",
    "train_fn_stays": "train_fn runs on the worker, so what it returns would not load in the model's own "
    "environment. Leave it out, use correction='adjust', or train in a task of your own and pass that to "
    "PromoteModelOperator.",
    "note_classes": "The history restarted when the classes changed.",
    "note_holdout": "The holdout has changed since the gate's last run. Weights stay relative to the base's "
    "own mix; if that mix is wrong, state source_prevalence.",
    # A candidate against the serving model.
    "only_labels": "The candidate gives only labels; the serving model gives probabilities.",
    "odds_unmoved": "The candidate's odds did not move as asked: its predictions did not move towards the "
    "heavier classes.",
    "odds_missed": "The candidate's odds did not move as asked: the weights ask for {asked:.3g} times the "
    "odds between the heaviest and lightest class, and it has {found:.3g} times; most likely {cause}.",
    "weights_lost": "the weights did not reach the fit",
    "other_sampling": "it was trained with other sampling or class weights than the base",
    "losses": "{where} the candidate's {metric:metric}{net} is {candidate:.4g} against the serving "
    "model's {serving:.4g}",
    "offset_removed": " (offset removed)",
    "at_new_mix": "At the new class mix",
    "on_labels": "On {rows:,} labelled rows",
    "by_weights": "By its weights on the labelled rows",
    "slight": "{won} But that is under the {least:percent} required.",
    "better": "{losses}, a gain of {share:.1%}.",
    "wins": "{losses}, a gain of {share:.1%} whose lower bound, {low:.1%}, is above zero.",
    "unsure": "{losses}, a gain of {share:.1%} whose lower bound, {low:.1%}, is not above zero. More "
    "labelled rows could tell.",
    "lucky": "{losses}, a gain of {share:.1%}. Label shift has held so far, and so few labels could show "
    "that much by chance.",
    "no_worse": "{losses}. That is not surely worse, and nothing else speaks for the serving correction.",
    "loses": "{losses}, which is no gain.",
    # Why a candidate or an alias moved. Events store these, so their codes and figures never change.
    "compared": "{comparison}",
    "adopted": "The caller said so.",
    "recovered": "The registry's tags said so.",
    "first_seen": "It served when the gate first looked.",
    "new_base": "It has another base than the version before it.",
    "accepted": "It was the challenger.",
    "rolled_back": "The move undid a promotion.",
    "by_hand": "The alias was moved by hand.",
    "answered": "{note}",
    "undone": "Rolled back. {note}",
    "forgotten": "The gate was reset. {note}",
    "outdated": "It was compared with version {old}, and version {new} serves now.",
    "no_note": "No reason was given.",
    "dry_run": "This is a dry run, so it was not registered.",
    "declined": "{by} turned it down. This mix will not be proposed again.",
    "lapsed": "The mix that it was made for has passed.",
    "refuted": "Labels showed it to be worse than the serving model.",
    "taken_up": "Labels have come, and a later run judges it on them.",
    "needs_labels": "It waits for labels to bear it out.",
    "reassessed": "Its batch was assessed again.",
    "newer": "A newer correction took its place.",
    "not_challenger": "It is no longer the challenger, so nothing was promoted.",
    "alias_moved": "The alias moved from version {old} to {new} during this run, and was left there. The "
    "next batch is assessed against what serves then.",
    "other_owner": "The gate {owner!r} owns the alias, so this one only reports.",
    "other_challenger": "Version {version} became the challenger during this run, and was left as such.",
    "overtaken": "The later batch {later!r} has been assessed since, and does not call for this correction.",
    # What became of a run's candidate.
    "outcome": "{comparison} {next}",
    "alert_rate": "{comparison} The alert rate goes from {before:percent} to {after:percent}.",
    "cut_off": "{comparison} It moves the cut-off on the raw score from {old:.4g} to {new:.4g}.",
    "adopt": "Adopt the gate. {instead}{chosen} {judged}{doubt}",
    "monitor_only": "No gain here, so monitor only. {instead}{chosen} {judged}{hint}",
    "unsteady": " That gain is within its variation from one period to the next, so it may not last. Replay "
    "again once you have more periods.",
    "more_cautious": "Your settings, which the tables show, did harm early on, so more cautious ones were "
    "taken. ",
    "chosen": "The settings were chosen on the periods before {period}, where the {metric:metric} changes "
    "by {change:+.1%}.",
    "judged": "From then on it changes by {change:+.1%}, against never acting.",
    "too_short": "Monitor only: the history has {periods} period{periods:plural} with labels, and {least} "
    "are needed to choose settings on some and judge them on others.",
    "try_labels": " The gate saw no labels. If yours come, replay with --label-delay or --known-at.",
    "over_cap": "That is above max_alert_rate, {most:percent}, so version {version} stays the challenger. "
    "{how}",
    "waits": "Version {version} has the alias {alias!r}. {how}",
    "expired": "Nobody answered in time, so version {version} stays the challenger. {how}",
    "awaits_labels": "Version {version} has the alias {alias!r}, and is promoted once labels bear it out.",
    "untried": "The model may have been trained on all the labels so far, so it waits for {least} labelled "
    "rows of later batches. Pass trained_until if it has not seen the latest.",
    "decide": "To serve it, run `{promote}`; to turn it down, `{decline}`.",
    "fixed_version": "The gate watches the fixed version {value}, so promotion has nothing to move: change "
    "the version that you serve and model_uri, or watch an alias, as in 'models:/{name}@champion'. To turn "
    "it down, run `{decline}`.",
    "promoted": "{model_uri} is now version {version}; version {old} has the alias {alias!r}.",
    # Label requests.
    "requested": "{rows:,} of the batch's {batch_rows:,} rows are in {path}. Fill in its column {column!r}. "
    "{outlook}",
    "will_give": "They should give the share of class {label!r} to within about {margin:.2g} points",
    "settles": "{interval}. About {needed:,} labels would tell the estimate, {estimate:percent}, from the "
    "serving mix, {serving:percent}{enough}.",
    "enough_labels": ", so these are enough",
    "more_labels": ", so ask for more rows",
    "all_requested": "That is every row, so the labels will give the batch's mix exactly.",
    "nothing_to_request": "The batch has no rows, so {path} was not written.",
    "already_filled": "{path} already has {labelled:,} label{labelled:plural} for this batch, and was left "
    "as it is. Name another file to draw again.",
    # Audits.
    "too_few_labels": "There are {rows:,} labelled rows, too few to judge this batch alone (the minimum is "
    "{least}). They are kept, and add up with those of other batches.",
    "inconclusive": "{shares}. That neither bears the estimate out nor rules it out; more labels or a larger "
    "holdout could. The labels are kept, and add up with those of other batches.",
    "no_estimate": "{shares}. There was no label-free estimate to compare that with.",
    "unrepresentative": "The {rows:,} labelled rows are not a fair sample: their mean score for class "
    "{label!r} is {labelled:percent}, and the batch's is {batch:percent}. So they cannot show its mix, loss "
    "or recall.{shown} Label a random sample, or give each row's sampling_probability. If labels are "
    "still coming, the gate learns their delay from later runs.",
    "no_flagged_outcomes": "No positive is known among the rows that the model flags, about {flagged:,} a "
    "batch, as when those are blocked. So the mix and recall cannot be measured. Let {share:percent} of them "
    "through at random for {least} outcomes a batch, or fewer and wait longer, and give each row's "
    "sampling_probability.",
    "none_let_through": "None of this batch's flagged rows has an outcome, as when a small holdback lets "
    "none through. So its labels are not used. Nothing needs doing.",
    "unrelated": "The scores do not predict these labels: the AUC is {auc:.2f}, and {usual:.2f} on the "
    "holdout. Nothing is learnt from them. Check that they are not inverted, or joined to the wrong rows.",
    "none_known": "No row has a label yet.",
    "silence_unsettled": "Rows without a label may yet get one. Later runs show how long that takes.",
    "pending": "Class {label!r} is {so_far:percent} of the labels so far, and that share is still changing. "
    "Too little is known yet to say where it will end.",
    "expected_share": "Class {label!r} is {so_far:percent} of the labels so far, and more are coming. By the "
    "delays of earlier batches it will end at {share:percent}{estimate}",
    "expected_confirmed": "{shares}. Nothing needs doing.",
    "expected_inconclusive": "{shares}. That neither bears the estimate out nor rules it out yet.",
    "expected_estimate_missed": "{shares}, which neither sampling nor the delays explain. Review any "
    "correction made from this estimate.",
    "flagged_precision": " Of the labelled rows that the model flagged, {precision:percent} were positive.",
    "labelled_share": "Class {label!r} was {share:percent} of the labelled rows{estimate}",
    "against_estimate": " against an estimate of {share:percent}",
    "confirmed": "{shares}, and each class's scores still match the holdout's. Nothing needs doing.",
    "estimate_missed": "{shares}, which sampling error does not explain. Check that the labels are a random "
    "sample of the batch; if they are, review any correction made from this estimate.",
    "classes_changed": "{shares}, and rows of class {label!r} no longer get the scores that they got on the "
    "holdout ({pvalue:p}). This is not label shift, so weights can mend only part of it. For the rest, train "
    "on recent labels.",
}


@dataclass(frozen=True)
class Reason:
    """`str` gives its words."""

    code: str
    figures: dict[str, str | int | float | bool | Reason | None]

    def __str__(self) -> str:
        return _Wording().vformat(WORDS[self.code], (), defaultdict(lambda: None, self.figures))

    @property
    def leading(self) -> Reason:
        """Without what was only added to it."""
        first = self.figures.get("first") if self.code in ("and_then", "in_segment") else None
        return first.leading if isinstance(first, Reason) else self


def because(code: str, /, **figures: Any) -> Reason:
    return Reason(code, figures)


def gaps_in(code: str) -> set[str]:
    """Return the names of the figures that a code's words need."""
    return {name for _, name, _, _ in Formatter().parse(WORDS[code]) if name}


def percent(share: float) -> str:
    """A share with a decimal, or with two digits that count if it is tiny."""
    if 0 < share < 0.01:
        return f"{100 * share:.{min(1 - floor(log10(100 * share)), 4)}f}%"
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


class _Wording(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if value is None:
            return ""
        match format_spec:
            case "percent":
                return percent(value)
            case "p":
                return "p < 0.0001" if value < 1e-4 else f"p = {value:.2g}"
            case "rough":
                return f"{float(f'{value:.2g}'):,.10g}"
            case "small":
                return "under 0.001" if value < 1e-3 else self.format_field(value, "rough")
            case "name":
                return value if len(value) <= _LONGEST_NAME else f"{value[: _LONGEST_NAME - 3]}..."
            case "metric":
                return METRIC_NAMES[str(value)]
            case "plural" | "es":
                return "" if value == 1 else "es" if format_spec == "es" else "s"
        return f"{value:{format_spec}}"
