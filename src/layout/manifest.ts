import { randomBytes } from 'node:crypto';
import { KeyshardError } from '../errors';
import type { Bytes } from '../redis/bytes';
import { quoted } from '../redis/quoting';
import { FORMATS, parseRecord } from './formats';
import type { ShardSet } from './names';
import { hashField, MAX_SHARDS } from './routing';

// A manifest is the record of where a hash, set or sorted set has its data. docs/format.md gives its stored form,
// and docs/protocol.md its phases.

export type CollectionName = 'hash' | 'set' | 'zset';

/** One set of shards. A move copies a key's data from one generation to another. */
export interface Generation extends ShardSet {
  /** A one-shard stand-in that holds a plain key's data for the length of a move. */
  readonly plain: boolean;
  /** Each shard has a gate once the generation is in use. Absent in a generation that an earlier release made. */
  readonly gated?: true;
}

/** A generation of a key that was deleted or has expired. The collector frees it once the replicas have the deletion. */
export interface Dropped extends Generation {
  /** How long the fences that then replace its shards stay. */
  readonly fenceMs: number;
}

/**
 * Whether the shards expire by themselves. Each shard's gate records this too. Earlier releases gave each shard a TTL a
 * little past the key's own, called its horizon. This release sets no such TTL. It only takes one off, in a way that
 * clients of those releases understand.
 */
export interface Horizon {
  /** Null or 'held' if the shards have no TTL. Otherwise when they expire, in epoch milliseconds. */
  readonly at: number | 'held' | null;
  /** Rises with each change of the gates, so that a late caller changes nothing. */
  readonly number: number;
  /** Every shard's gate has been given this horizon. */
  readonly isApplied: boolean;
  /** The first time at which some shard may expire. */
  readonly safeUntil: number | null;
  /** The key's deadline when `at` was chosen. */
  readonly deadline: number | null;
}

/** What a raw DEL or SET left behind, from which the key can be restored. */
export interface Remains {
  readonly type: CollectionName;
  readonly phase: Phase;
  readonly deadline: number | null;
  /** When its shards expire, if an earlier release gave them a TTL. */
  readonly until: number | null;
  /** When the collector frees it. Absent if an earlier release wrote this. */
  readonly freeAt?: number;
}

/** The fields that a manifest has in every phase. */
export interface Common {
  readonly format: number;
  /** Random for each revision, and near the start, so that a few bytes tell a fence from any other. */
  readonly stamp: string;
  /** Null only while no manifest is stored. */
  readonly type: CollectionName | null;
  readonly revision: number;
  /** The hash of the key's name, so that a fence that was renamed does not pass for another key's. */
  readonly keyHash: number;
  /** The user allows eviction, giving up every guarantee. */
  readonly cache: boolean;
  /** Some field of this hash has had a TTL of its own, so elements may go without any client's doing. */
  readonly fieldTtls?: true;
  readonly horizon: Horizon;
  /** Old copies that await cleanup. */
  readonly retired: readonly Generation[];
  /** Generations that await the collector. They are stored among `retired`, so that earlier releases keep them. */
  readonly dropped: readonly Dropped[];
  /** On a cluster: renames of shards that a failover could still lose, and that are then repeated. */
  readonly unconfirmed: readonly Transfer[];
  /** The last few generations that were freed, for a runner that wakes up late. */
  readonly cleaned: readonly ShardSet[];
  /** The last few generations that were in use when the key was deleted. */
  readonly ended: readonly ShardSet[];
  /** A deleted key's shard count, for when it is made again. */
  readonly lastShards: number | null;
  readonly remains: Remains | null;
}

/** No move is under way. */
export interface Resting {
  readonly phase: 'rest';
  /** Null when the data is at the user's own key. */
  readonly home: Generation | null;
}

/** The phases of a move by a copy. */
interface ByCopy {
  /** It frees its source as it goes, and so keeps no old copy. Once set, this stays until the key is at rest. */
  readonly frees?: true;
}

/** A move is copying the data from `source` to `target`. */
export interface Copying extends ByCopy {
  readonly phase: 'copying';
  readonly drains?: undefined;
  readonly source: Generation;
  readonly target: Generation;
}

/** An aborted copy is being undone. `source` is that move's target, and `origin` was its source. */
export interface Reverting extends ByCopy {
  readonly phase: 'reverting';
  readonly drains?: undefined;
  readonly origin: Generation;
  readonly source: Generation;
  readonly target: Generation;
}

/** A move in place is taking the data out of `source`, into `target`. Its abort is the same with the two swapped. */
export interface Draining {
  readonly phase: 'copying' | 'reverting';
  readonly drains: true;
  readonly source: Generation;
  readonly target: Generation;
}

/** A move has brought all the data from `outgoing` to `home`, whose shards are being closed to the move's scripts. */
export interface Closing extends ByCopy {
  readonly phase: 'closing';
  readonly home: Generation;
  readonly outgoing: readonly Generation[];
}

/** The renaming of each shard from one generation to another. Each `key` is a user key's name, in hex. */
export interface Transfer {
  readonly from: { readonly key: string; readonly generation: Generation };
  readonly to: { readonly key: string; readonly generation: Generation };
}

/** A step that takes effect at one instant for every client: whoever meets it finishes it before going on. */
export interface Switching {
  readonly phase: 'switching';
  /** The generations that the switch takes out of use. */
  readonly outgoing: readonly Generation[];
  readonly transfer: Transfer | null;
  /** The phase that follows the switch. */
  readonly then: Phase;
  /** The key is deleted instead, if the transfer finds it empty. */
  readonly unlessEmpty?: boolean;
  /** The transfer undoes a switch that a failover lost, so it fetches each shard from wherever that put it. */
  readonly recovers?: boolean;
}

export type Phase = Resting | Copying | Reverting | Draining | Closing;
export type Manifest = Common & Phase;
/** The manifest of a move by a copy, or of its abort. It leaves out a move in place. */
export type MovingManifest = Common & (Copying | Reverting);
export type StoredManifest = Manifest | (Common & Switching);

export const PLAIN: Resting = { phase: 'rest', home: null };
export const NO_HORIZON: Horizon = { at: null, number: 0, isApplied: true, safeUntil: null, deadline: null };
/** How many generations `cleaned` and `ended` keep. */
const REMEMBERED = 8;
/** The format that 0.2.0 writes. It has no shards that are together, no freeing and no per-field TTLs. */
const SPREAD_FORMAT = 2;

export const NEVER_MOVED: Manifest = {
  format: FORMATS.collection,
  stamp: '',
  type: null,
  revision: 0,
  keyHash: 0,
  cache: false,
  horizon: NO_HORIZON,
  retired: [],
  dropped: [],
  unconfirmed: [],
  cleaned: [],
  ended: [],
  lastShards: null,
  remains: null,
  ...PLAIN,
};

export function isMoving(manifest: Manifest): manifest is Common & (Copying | Reverting | Draining) {
  return manifest.phase === 'copying' || manifest.phase === 'reverting';
}

export function isDraining(manifest: Manifest): manifest is Common & Draining {
  return 'drains' in manifest;
}

export function isFreeing(phase: Phase | Switching): boolean {
  return 'frees' in phase && phase.frees === true;
}

/** Whether a copy that kept its source is being undone. Until that is over, the key's elements cannot be counted cheaply. */
export function isUndoingACopy(manifest: Manifest): manifest is Common & Reverting {
  return manifest.phase === 'reverting' && !manifest.drains && !manifest.frees;
}

/** Whether fields may expire in a move's source and in its target at once. No count of such a move can be trusted. */
export function carriesFieldTtls(manifest: Manifest): boolean {
  return manifest.fieldTtls === true && isFreeing(manifest);
}

/** Whether all of a generation's shards are in the key's own slot. */
export function isInOneSlot({ together, shards }: ShardSet): boolean {
  return together === true || shards === 1;
}

/** Whether the key is an ordinary Redis key, with no move under way. */
export function restsOnPlain(manifest: Phase | Switching): boolean {
  return manifest.phase === 'rest' && manifest.home === null;
}

/** Every generation that holds live data. */
export function generationsInUse(manifest: Phase): Generation[] {
  switch (manifest.phase) {
    case 'rest':
      return manifest.home ? [manifest.home] : [];
    case 'copying':
      return [manifest.source, manifest.target];
    case 'reverting':
      if (manifest.drains) return [manifest.source, manifest.target];
      return [manifest.origin, manifest.source, manifest.target];
    case 'closing':
      return [...manifest.outgoing, manifest.home];
  }
}

/** The generations in use, and the old copies that await cleanup. */
export function generationsWithData(manifest: Manifest): Generation[] {
  return [...generationsInUse(manifest), ...manifest.retired];
}

/** Where the data is, or will be when the move under way ends. Null is the user's own key, at rest. */
export function destination(manifest: Phase): Generation | null {
  return 'target' in manifest ? manifest.target : manifest.home;
}

export function freshGeneration(shards: number, { together }: { together?: boolean } = {}): Generation {
  const id = randomBytes(6).toString('hex');
  return { id, shards, plain: shards === 1, gated: true, ...(together && shards > 1 && { together }) };
}

/** The fields of `Common`, in the order in which they are stored. */
const COMMON_FIELDS = [
  'format',
  'stamp',
  'type',
  'revision',
  'keyHash',
  'cache',
  'fieldTtls',
  'horizon',
  'retired',
  'dropped',
  'unconfirmed',
  'cleaned',
  'ended',
  'lastShards',
  'remains',
] as const;

function commonOf(manifest: Common): Common {
  const entries = COMMON_FIELDS.map((field) => [field, manifest[field]]);
  return Object.fromEntries(entries) as Pick<Common, (typeof COMMON_FIELDS)[number]>;
}

/** The fields of a manifest that belong to its phase. */
export function phaseOf(manifest: Manifest): Phase {
  const common = commonOf(manifest);
  const entries = Object.entries(manifest).filter(([name]) => !(name in common));
  return Object.fromEntries(entries) as unknown as Phase;
}

/** The next revision: `changes` applied, and the fields of the old phase gone. */
export function revise<Next extends Phase | Switching>(
  manifest: Common,
  phase: Next,
  changes: Partial<Common> = {},
): Common & Next {
  const next = {
    format: FORMATS.collection,
    stamp: randomBytes(6).toString('hex'),
    revision: manifest.revision + 1,
  };
  return { ...commonOf(manifest), ...next, ...changes, ...phase };
}

/** The next revision, in the same phase. */
export function amend(manifest: Manifest, changes: Partial<Common>): Manifest {
  return revise(manifest, phaseOf(manifest), changes);
}

/** The newest few of `generations`, in the short form that `cleaned` and `ended` keep. */
export function lastFew(...generations: ShardSet[]): ShardSet[] {
  return generations.slice(-REMEMBERED).map(({ id, shards, together }) => ({ id, shards, together }));
}

/** What a manifest keeps of a key that is deleted. */
export function onDeletion(manifest: Manifest): Partial<Common> {
  const shards = destination(manifest)?.shards ?? 1;
  return {
    horizon: { ...NO_HORIZON, number: manifest.horizon.number + 1 },
    retired: [],
    cleaned: lastFew(...manifest.cleaned, ...manifest.retired),
    ended: lastFew(...manifest.ended, ...generationsInUse(manifest)),
    lastShards: shards > 1 ? shards : null,
  };
}

/** Whether a deletion or a rename has left work that must wait until the replicas have it. */
export function awaitsReplicas({ dropped, unconfirmed }: Common): boolean {
  return dropped.length > 0 || unconfirmed.length > 0;
}

/** Whether a deletion or a rename has left the collector work to do. */
export function hasLeftovers(manifest: Common): boolean {
  return awaitsReplicas(manifest) || manifest.remains !== null;
}

/** Every generation that may still have data: those in use, the old copies, and what a deletion has left. */
export function allGenerations(manifest: StoredManifest): Generation[] {
  const inUse =
    manifest.phase === 'switching'
      ? [...manifest.outgoing, ...generationsInUse(manifest.then)]
      : generationsInUse(manifest);
  const remains = manifest.remains ? generationsInUse(manifest.remains.phase) : [];
  return [...inUse, ...manifest.retired, ...manifest.dropped, ...remains];
}

/**
 * The format to store a manifest in. A key that uses no newer feature gets format 2, so that clients of 0.2.0 can use
 * it.
 */
function formatFor(manifest: StoredManifest): number {
  const phases = [
    manifest.phase === 'switching' ? manifest.then : manifest,
    manifest.remains?.phase ?? PLAIN,
  ];
  const isNew =
    phases.some(isFreeing) ||
    allGenerations(manifest).some(({ together }) => together) ||
    (manifest.fieldTtls && !restsOnPlain(manifest));
  return isNew ? FORMATS.collection : SPREAD_FORMAT;
}

export function encodeManifest(manifest: StoredManifest): Bytes {
  const { retired, dropped, unconfirmed } = manifest;
  return JSON.stringify({
    ...manifest,
    format: formatFor(manifest),
    retired: [...retired, ...dropped],
    dropped: undefined,
    unconfirmed: unconfirmed.length > 0 ? unconfirmed : undefined,
  }) as Bytes;
}

function isDropped(generation: Generation): generation is Dropped {
  return 'fenceMs' in generation;
}

/** The fields in which format 1 differs. Its deadline was in the manifest and on each shard of an expiring generation. */
interface Format1 {
  readonly deadline: number | null;
  readonly deadlineNumber: number;
  /** Generations of which only fences remain, with no TTL. */
  readonly cleaned: readonly ShardSet[];
  readonly retired: readonly Generation[];
}

/**
 * Reads a manifest of 0.1.0. If its shards may have a TTL, its horizon is marked as not applied, so that a load
 * upgrades it.
 */
function fromFormat1(parsed: object): Manifest {
  const { deadline, deadlineNumber, cleaned, retired, ...rest } = parsed as Format1;
  const old = rest as Manifest;
  const isExpiring = (generation: Generation): boolean =>
    'expiring' in generation && Boolean(generation.expiring);
  const mayExpire = deadline !== null || generationsInUse(old).some(isExpiring);
  return {
    ...old,
    stamp: '',
    horizon: { at: null, number: deadlineNumber, isApplied: !mayExpire, safeUntil: null, deadline },
    retired: [...retired, ...cleaned.map((generation) => ({ ...generation, plain: false }))],
    dropped: [],
    unconfirmed: [],
    cleaned: [],
    ended: [],
    lastShards: null,
    remains: null,
  };
}

/** The inverse of what `encodeManifest` does to the lists. */
function withListsApart(parsed: StoredManifest): StoredManifest {
  return {
    ...parsed,
    retired: parsed.retired.filter((generation) => !isDropped(generation)),
    dropped: parsed.retired.filter(isDropped),
    unconfirmed: parsed.unconfirmed ?? [],
  };
}

function isGeneration(generation: ShardSet): boolean {
  const { id, shards } = generation;
  return /^\w+$/.test(id) && Number.isInteger(shards) && shards >= 1 && shards <= MAX_SHARDS;
}

function isSound(manifest: StoredManifest): boolean {
  const inUse =
    manifest.phase === 'switching'
      ? [...manifest.outgoing, ...generationsInUse(manifest.then)]
      : generationsInUse(manifest);
  return [...inUse, ...manifest.retired].every(isGeneration);
}

/** Reads the manifest of `key` in any format. Undefined if `stored` is not a manifest. It throws for another key's. */
export function decodeManifest(stored: Bytes, key: Bytes): StoredManifest | undefined {
  const parsed = parseRecord<StoredManifest>('collection', stored, quoted(key), isSound);
  if (!parsed) return undefined;
  const manifest = parsed.format === 1 ? fromFormat1(parsed) : withListsApart(parsed);
  if (manifest.keyHash === hashField(key)) return manifest;
  throw new KeyshardError(
    'LAYOUT_DAMAGED',
    `${quoted(key)} holds the fence of another sharded key, whose data has not moved with it. Rename it back.`,
  );
}

/** Whether the generation with this id is in use, is an old copy, or is among the last few that were `cleaned`. */
export function mentions(manifest: Manifest, id: string): boolean {
  return [...generationsWithData(manifest), ...manifest.cleaned].some((generation) => generation.id === id);
}

/** Whether a generation was lately in use when the key was deleted. */
export function hasEnded(manifest: Manifest, id: string): boolean {
  return manifest.ended.some((generation) => generation.id === id);
}
