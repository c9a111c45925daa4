import type { KeyStatus, UnreadableKey } from '../../inspect/status';
import { sum } from '../../quantities';
import { show } from '../output';
import { gauge, prometheusText, type Sample, singleGauge, unixSeconds } from './prometheus';

/**
 * The most series in a gauge that is labelled by key. A pattern may shard a million keys, so only the highest values
 * are listed.
 */
const MOST_SERIES = 100;

type Figure = (status: KeyStatus) => number | undefined;

/** A move is stuck if it is not paused, and either has no runner or has one that is waiting for the server. */
const isStuck: Figure = ({ move }) =>
  move && Number(!move.paused && (!move.runner || Boolean(move.progress?.waitingFor)));

const shareDone: Figure = ({ move }) =>
  move && (move.progress?.total ? move.progress.done / move.progress.total : 0);

const lastRefusalSeconds: Figure = ({ refusals }) => refusals && Math.floor(refusals[0]!.at / 1000);

export function statusMetrics(
  found: readonly (KeyStatus | UnreadableKey)[],
  awaitingCollection: number | null,
): string {
  const keys = found.filter((status) => status.phase !== 'unreadable');
  const byKey = (figureOf: Figure): Sample[] =>
    keys
      .map((status) => ({ labels: { key: show(status.key) }, value: figureOf(status) ?? null }))
      .filter(({ value }) => value !== null)
      .sort((a, b) => b.value! - a.value!)
      .slice(0, MOST_SERIES);
  const total = (figureOf: Figure): number => sum(keys.map((status) => figureOf(status) ?? 0));
  const isSharded: Figure = ({ together }) => Number(together !== undefined);
  return prometheusText([
    singleGauge('status_timestamp_seconds', 'When this was read.', unixSeconds(new Date().toISOString())),
    singleGauge('sharded_keys', 'Hashes, sets and sorted sets that have shards.', total(isSharded)),
    singleGauge('unreadable_keys', 'Keys whose layout cannot be read.', found.length - keys.length),
    singleGauge(
      'kept_copies',
      'Old copies that await cleanup.',
      total((status) => status.copiesAwaitingCleanup),
    ),
    singleGauge(
      'missing_shards',
      'Shards of caches that Redis has evicted.',
      total((status) => status.missingShards),
    ),
    gauge('awaiting_collection', 'Keys that the collector is due to look at.', [
      { labels: {}, value: awaitingCollection },
    ]),
    gauge(
      'fullest_shard_elements',
      "The elements of a key's fullest shard.",
      byKey(({ size }) => size?.fullestShard),
    ),
    gauge('move_stuck', '1 if a move has no runner, or is waiting for the server.', byKey(isStuck)),
    gauge(
      'move_paused',
      '1 if a move is paused.',
      byKey(({ move }) => move && Number(move.paused)),
    ),
    gauge('move_done_ratio', 'How far the present stage of a move has come.', byKey(shareDone)),
    gauge(
      'last_refusal_timestamp_seconds',
      'When a sharded key last refused a call.',
      byKey(lastRefusalSeconds),
    ),
  ]);
}
