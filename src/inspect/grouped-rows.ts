import { hasCode, messageOf } from '../errors';
import {
  type Generation,
  generationsInUse,
  generationsWithData,
  isMoving,
  type Manifest,
  mentions,
} from '../layout/manifest';
import { type Layout, StoredKey } from '../layout/stored-key';
import { refusedCallsWithRemedies } from '../move/plan/noted-needs';
import { assertNoShardMissing } from '../protocol/missing-shards';
import { sum } from '../quantities';
import { type Bytes, toName } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { fanOutOver } from '../redis/fan-out';
import { assertStructureWhole } from '../structures/structure-of';
import type { Census } from './census';
import type { Companions, Group, NumberedGroup } from './key-groups';
import { type KeyRow, type Limits, limitsPassed, type ScanReport } from './scan-report';

/** The kinds of companion that show a key to be a chunked string, a split object or a counter. */
const STRUCTURE_KINDS = ['chunks', 'part', 'counter'];
const NO_TTL = -1;

interface Measures {
  readonly limits: Limits;
  /** False where MEMORY is blocked, so that only strings have a size in bytes. */
  readonly knowsBytes: boolean;
}

export interface GroupedRows {
  rows: KeyRow[];
  awaitingCleanup: ScanReport['awaitingCleanup'];
  damaged: ScanReport['damagedKeys'];
  refusing: ScanReport['refusingKeys'];
}

/**
 * The generations whose shards add up to the key's size. During a copy that keeps its old copy, that is the old
 * generation alone, since it still has every element that the move began with.
 */
function measuredGenerations(manifest: Manifest): Generation[] {
  if (manifest.phase === 'closing') return [manifest.home];
  if (!isMoving(manifest) || manifest.drains || manifest.frees) return generationsInUse(manifest);
  return [manifest.phase === 'reverting' ? manifest.origin : manifest.source];
}

/** The generations that an unfinished switch, or the end of the key, has left behind. */
function generationsLeftBehind({ manifest, unfinished }: Layout): Generation[] {
  const left: Generation[] = [];
  if (unfinished?.phase === 'switching') left.push(...unfinished.outgoing);
  else if (unfinished) left.push(...generationsWithData(unfinished));
  if (manifest.remains) left.push(...generationsInUse(manifest.remains.phase));
  return left;
}

/** The shards that were found, but whose generation the layout does not know. */
function unnamedShards(layout: Layout, companions: Companions): Group[] {
  const { manifest, unfinished } = layout;
  // A deletion or a rename is half done, and its next step may put any of these generations in the manifest.
  if (unfinished?.phase === 'switching') return [];
  const alsoNamed = [...generationsLeftBehind(layout), ...manifest.dropped].map(({ id }) => id);
  return [...companions.byGeneration]
    .filter(([id]) => !mentions(manifest, id) && !alsoNamed.includes(id))
    .flatMap(([, byRole]) => [...byRole.values()]);
}

class RowMaker implements GroupedRows {
  readonly rows: KeyRow[] = [];
  readonly awaitingCleanup: GroupedRows['awaitingCleanup'] = [];
  readonly damaged: GroupedRows['damaged'] = [];
  readonly refusing: GroupedRows['refusing'] = [];

  constructor(
    private readonly connection: Connection,
    private readonly measures: Measures,
  ) {}

  addFamily(stem: Bytes, family: NumberedGroup): void {
    const row = this.rowOf(stem, 'family', [family], family.shards);
    if (family.isOneFinding) row.bigShards = family.findings.sort((a, b) => a - b);
    else row.over = [];
    this.rows.push(row);
  }

  async addUserKey(name: Bytes, companions: Companions): Promise<void> {
    const { byKind, byGeneration } = companions;
    const cutElements = byKind.get('cut');
    if (cutElements) this.addCleanup(name, [cutElements], 'migrate cleanup');
    await this.addPieces(name, companions);
    try {
      const key = new StoredKey(this.connection, name);
      if (STRUCTURE_KINDS.some((kind) => byKind.has(kind))) await assertStructureWhole(key);
      if (byGeneration.size === 0 && !byKind.has('manifest')) return;
      const layout = await key.load();
      this.addSharded(layout, companions);
      const [refused] = await refusedCallsWithRemedies(layout);
      if (refused) this.refusing.push({ database: this.connection.database, key: toName(name), ...refused });
      await assertNoShardMissing(layout);
      // Shards that no manifest names are damage only if they have no TTL. With one, they expire by themselves.
      if (await this.anyLacksTtl(unnamedShards(layout, companions))) {
        this.addDamage(name, `${key.label} has shards that no manifest names.`);
      }
    } catch (error) {
      if (!hasCode(error, 'LAYOUT_DAMAGED', 'NEWER_FORMAT')) throw error;
      this.addDamage(name, messageOf(error));
    }
  }

  /**
   * Adds the row of a split object or a chunked string. If the key itself is gone, its parts or chunks are listed as
   * awaiting cleanup instead.
   */
  private async addPieces(name: Bytes, { byKind }: Companions): Promise<void> {
    const parts = byKind.get('part');
    const chunks = byKind.get('chunk');
    const pieces = parts ?? chunks;
    if (!pieces) return;
    if ((await this.connection.call<string>('TYPE', name)) === 'none') {
      this.addCleanup(name, [pieces], 'maintain');
      return;
    }
    if (parts) this.rows.push(this.rowOf(name, 'object', [parts]));
    if (chunks) this.rows.push(this.rowOf(name, 'chunked', [chunks], chunks.keys));
  }

  private addSharded(layout: Layout, companions: Companions): void {
    const { key, manifest } = layout;
    const measured = measuredGenerations(manifest);
    const shards = measured.flatMap(({ id }) => companions.shardsOf(id, ['data', 'frozen']));
    if (shards.length > 0) this.rows.push(this.rowOf(key.name, 'sharded', shards, measured.at(-1)!.shards));

    const leftBehind = generationsLeftBehind(layout);
    const oldGenerations = [...manifest.retired, ...manifest.dropped, ...leftBehind];
    const oldShards = oldGenerations.flatMap(({ id }) =>
      companions.shardsOf(id, ['data', 'frozen', 'touched']),
    );
    const hasLastingLeftovers = leftBehind.length > 0 && !manifest.remains?.until;
    if (oldShards.length > 0 || hasLastingLeftovers) this.addCleanup(key.name, oldShards, 'cleanup');
  }

  private async anyLacksTtl(groups: Group[]): Promise<boolean> {
    const ttls = await fanOutOver(groups, ({ example }) => this.connection.call('PTTL', example));
    return ttls.some((ttl) => Number(ttl) === NO_TTL);
  }

  private addCleanup(name: Bytes, groups: Group[], by: GroupedRows['awaitingCleanup'][number]['by']): void {
    const bytes = sum(groups.map((group) => group.memory));
    this.awaitingCleanup.push({ database: this.connection.database, key: toName(name), bytes, by });
  }

  private addDamage(name: Bytes, problem: string): void {
    this.damaged.push({ database: this.connection.database, key: toName(name), problem });
  }

  private rowOf(name: Bytes, layout: KeyRow['layout'], groups: Group[], shards?: number): KeyRow {
    const { type, node } = groups[0]!;
    const isString = type === 'string';
    const hasBytes = isString || this.measures.knowsBytes;
    const elements = isString ? null : sum(groups.map((group) => group.elements));
    const fullestShard = {
      elements: isString ? null : Math.max(...groups.map((group) => group.mostElements)),
      bytes: hasBytes ? Math.max(...groups.map((group) => group.mostBytes)) : null,
    };
    return {
      database: this.connection.database,
      key: toName(name),
      type,
      layout,
      node,
      elements,
      bytes: hasBytes ? sum(groups.map((group) => group.memory)) : null,
      over: limitsPassed(type, fullestShard, this.measures.limits),
      shards,
      fullestShard,
      balance: shards && elements ? (fullestShard.elements! * shards) / elements : undefined,
    };
  }
}

/** Turns the groups that a scan has summed up into one row for each user key or family. */
export async function groupedRows(
  connection: Connection,
  census: Census,
  measures: Measures,
): Promise<GroupedRows> {
  const maker = new RowMaker(connection, measures);
  for (const [stem, group] of census.numbered) {
    if (group.isFamily) maker.addFamily(stem, group);
  }
  await fanOutOver([...census.companions], ([name, companions]) => maker.addUserKey(name, companions));
  return maker;
}
