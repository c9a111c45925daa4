import { hasCode, messageOf } from '../errors';
import {
  destination,
  type Generation,
  generationsInUse,
  generationsWithData,
  isMoving,
  type Manifest,
  mentions,
} from '../layout/manifest';
import { StoredKey } from '../layout/stored-key';
import { assertNoShardMissing } from '../protocol/missing-shards';
import { sum } from '../quantities';
import { type Bytes, toName } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { fanOutOver } from '../redis/fan-out';
import { assertStructureWhole } from '../structures/structure-of';
import type { Census, Group } from './census';
import { type KeyRow, type Limits, limitsPassed, type ScanReport } from './scan-report';

/** The groups that show a key to be a chunked string, a split object or a counter. */
const STRUCTURE_GROUPS = ['chunks', 'part', 'counter'];

export interface GroupedRows {
  rows: KeyRow[];
  awaitingCleanup: ScanReport['awaitingCleanup'];
  damaged: ScanReport['damagedKeys'];
}

/** Turns the groups that a scan has summed up into one row for each user key or family. */
export async function groupedRows(
  connection: Connection,
  census: Census,
  limits: Limits,
  knowsBytes: boolean,
): Promise<GroupedRows> {
  const { database } = connection;
  const result: GroupedRows = { rows: [], awaitingCleanup: [], damaged: [] };
  const addRow = (name: Bytes, layout: KeyRow['layout'], groups: Group[], shards?: number): void => {
    if (groups.length === 0) return;
    const { type, node } = groups[0]!;
    const [hasBytes, elements] = [
      knowsBytes || type === 'string',
      type === 'string' ? null : sum(groups.map((group) => group.elements)),
    ];
    const fullestShard = {
      elements: elements === null ? null : Math.max(...groups.map((group) => group.mostElements)),
      bytes: hasBytes ? Math.max(...groups.map((group) => group.mostBytes)) : null,
    };
    const balance = shards && elements ? (fullestShard.elements! * shards) / elements : undefined;
    const bytes = hasBytes ? sum(groups.map((group) => group.memory)) : null;
    result.rows.push({
      database,
      key: toName(name),
      type,
      layout,
      node,
      elements,
      bytes,
      over: limitsPassed(type, fullestShard, limits),
      shards,
      fullestShard,
      balance,
    });
  };

  const addSharded = (
    name: Bytes,
    manifest: Manifest,
    left: Generation[],
    groups: Map<string, Group>,
  ): void => {
    const of = (id: string, ...roles: string[]): Group[] =>
      roles.flatMap((role) => groups.get(`${id} ${role}`) ?? []);
    // During a move, the old copy is the one that has everything.
    const live = isMoving(manifest)
      ? manifest.phase === 'reverting'
        ? manifest.origin
        : manifest.source
      : destination(manifest);
    if (live) addRow(name, 'sharded', of(live.id, 'data', 'frozen'), live.shards);
    const retired = [...manifest.retired, ...manifest.dropped, ...left].flatMap(({ id }) =>
      of(id, 'data', 'frozen', 'touched'),
    );
    if (retired.length > 0 || (left.length > 0 && !manifest.remains?.until)) {
      result.awaitingCleanup.push({
        database,
        key: toName(name),
        bytes: sum(retired.map((group) => group.memory)),
        by: 'cleanup',
      });
    }
  };

  for (const [stem, group] of census.numbered) {
    if (!group.isFamily) continue;
    addRow(stem, 'family', [group], group.highest + 1);
    Object.assign(
      result.rows.at(-1)!,
      group.isOneFinding ? { bigShards: group.findings.sort((a, b) => a - b) } : { over: [] },
    );
  }
  await fanOutOver([...census.owned], async ([name, { groups }]) => {
    const [cut, part, chunk] = ['cut', 'part', 'chunk'].map((kind) => groups.get(kind));
    if (cut) {
      result.awaitingCleanup.push({ database, key: toName(name), bytes: cut.memory, by: 'migrate cleanup' });
    }
    const pieces = part ?? chunk;
    if (pieces && (await connection.call<string>('TYPE', name)) === 'none') {
      result.awaitingCleanup.push({ database, key: toName(name), bytes: pieces.memory, by: 'maintain' });
    } else {
      if (part) addRow(name, 'object', [part]);
      if (chunk) addRow(name, 'chunked', [chunk], chunk.keys);
    }
    const generations = [...groups].filter(([kind]) => kind.includes(' '));
    try {
      const key = new StoredKey(connection, name);
      if (STRUCTURE_GROUPS.some((kind) => groups.has(kind))) await assertStructureWhole(key);
      if (generations.length === 0 && !groups.has('manifest')) return;
      const layout = await key.load();
      const { manifest, unfinished } = layout;
      const isSwitching = unfinished?.phase === 'switching';
      const left = [
        ...(unfinished ? (isSwitching ? unfinished.outgoing : generationsWithData(unfinished)) : []),
        ...(manifest.remains ? generationsInUse(manifest.remains.phase) : []),
      ];
      addSharded(name, manifest, left, groups);
      await assertNoShardMissing(layout);
      const isNamed = (id: string): boolean =>
        isSwitching ||
        mentions(manifest, id) ||
        [...left, ...manifest.dropped].some((generation) => generation.id === id);
      const unnamed = generations.filter(([kind]) => !isNamed(kind.split(' ')[0]!));
      // Those with a TTL go by themselves.
      if (
        (await fanOutOver(unnamed, ([, { example }]) => connection.call('PTTL', example))).some(
          (ttl) => Number(ttl) === -1,
        )
      ) {
        result.damaged.push({
          database,
          key: toName(name),
          problem: `${key.label} has shards that no manifest names.`,
        });
      }
    } catch (error) {
      if (!hasCode(error, 'LAYOUT_DAMAGED', 'NEWER_FORMAT')) throw error;
      result.damaged.push({ database, key: toName(name), problem: messageOf(error) });
    }
  });
  return result;
}
