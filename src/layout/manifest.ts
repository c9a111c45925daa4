import { randomBytes } from 'node:crypto';
import { KeyshardError } from '../errors';
import type { Bytes } from '../redis/bytes';
import { quoted } from '../redis/quoting';
import { fromFormat1 } from './format-1';
import { FORMATS, parseRecord } from './formats';
import type { ShardSet } from './names';
import { hashField, MAX_SHARDS } from './routing';

export type CollectionName = 'hash' | 'set' | 'zset';

export interface Generation extends ShardSet {
  /** A one-shard stand-in that holds a plain key's data for the length of a move. */
  readonly plain: boolean;
  /** Each shard has a gate once the generation is in use. Earlier releases did not say. */
  readonly gated?: true;
}

/** A generation of a key that has ended. The collector clears it away once the replicas know of that. */
export interface Dropped extends Generation {
  /** How long its fences then stay. */
  readonly fenceMs: number;
}

/**
 * What the shards' gates are to say. Earlier releases gave each shard a TTL a little past the key's, its horizon,
 * and kept it there. This release only takes such a TTL off, in a way that they understand.
 */
export interface Horizon {
  /** Null or 'held' if the shards have no TTL. Otherwise when they expire, in epoch milliseconds. */
  readonly at: number | 'held' | null;
  /** Rises with each change of the gates, so that a late caller changes nothing. */
  readonly number: number;
  /** Every shard has a gate that says so. */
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
  /** When the collector frees it. Earlier releases did not say. */
  readonly freeAt?: number;
}

export interface Common {
  readonly format: number;
  /** Random for each revision, and near the start, so that a few bytes tell a fence from any other. */
  readonly stamp: string;
  /** Null only while no manifest is stored. */
  readonly type: CollectionName | null;
  readonly revision: number;
  /** Of the key's name. A fence that was renamed must not pass for another key's. */
  readonly keyHash: number;
  /** The user allows eviction, giving up every guarantee. */
  readonly cache: boolean;
  readonly horizon: Horizon;
  /** Old copies that await cleanup. */
  readonly retired: readonly Generation[];
  /** They are stored among the old copies, where earlier releases keep them too. */
  readonly dropped: readonly Dropped[];
  /** On a cluster: renames of shards that a failover could still lose, and that are then repeated. */
  readonly unconfirmed: readonly Transfer[];
  /** The last few generations that were freed, for a runner that wakes up late. */
  readonly cleaned: readonly ShardSet[];
  /** The last few that were in use when the key was deleted. */
  readonly ended: readonly ShardSet[];
  /** A deleted key's shard count, for when it is made again. */
  readonly lastShards: number | null;
  readonly remains: Remains | null;
}

export interface Resting {
  readonly phase: 'rest';
  /** Null when the data is at the user's own key. */
  readonly home: Generation | null;
}
export interface Copying {
  readonly phase: 'copying';
  readonly source: Generation;
  readonly target: Generation;
}
/** `source` is the aborted move's target, and `origin` was its source. */
export interface Reverting {
  readonly phase: 'reverting';
  readonly origin: Generation;
  readonly source: Generation;
  readonly target: Generation;
}
export interface Closing {
  readonly phase: 'closing';
  readonly home: Generation;
  readonly outgoing: readonly Generation[];
}

/** Each shard is renamed from one generation to another. A key is its name in hex. */
export interface Transfer {
  readonly from: { readonly key: string; readonly generation: Generation };
  readonly to: { readonly key: string; readonly generation: Generation };
}

/** A step that takes effect at one instant for every client: whoever meets it finishes it before going on. */
export interface Switching {
  readonly phase: 'switching';
  /** These have ended. */
  readonly outgoing: readonly Generation[];
  readonly transfer: Transfer | null;
  readonly then: Phase;
  /** The key is deleted instead, if the transfer finds it empty. */
  readonly unlessEmpty?: boolean;
  /** The transfer undoes a switch that a failover lost, so it fetches each shard from wherever that put it. */
  readonly recovers?: boolean;
}

export type Phase = Resting | Copying | Reverting | Closing;
export type Manifest = Common & Phase;
export type MovingManifest = Common & (Copying | Reverting);
export type StoredManifest = Manifest | (Common & Switching);

export const PLAIN: Resting = { phase: 'rest', home: null };
export const NO_HORIZON: Horizon = { at: null, number: 0, isApplied: true, safeUntil: null, deadline: null };
const REMEMBERED = 8;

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

export function isMoving(manifest: Manifest): manifest is MovingManifest {
  return manifest.phase === 'copying' || manifest.phase === 'reverting';
}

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
      return [manifest.origin, manifest.source, manifest.target];
    case 'closing':
      return [...manifest.outgoing, manifest.home];
  }
}

/** Those in use, and the old copies. */
export function generationsWithData(manifest: Manifest): Generation[] {
  return [...generationsInUse(manifest), ...manifest.retired];
}

/** Where the data is, or will be when the move under way ends. Null is the user's own key, at rest. */
export function destination(manifest: Phase): Generation | null {
  return 'target' in manifest ? manifest.target : manifest.home;
}

export function freshGeneration(shards: number): Generation {
  return { id: randomBytes(6).toString('hex'), shards, plain: shards === 1, gated: true };
}

/** In their stored order. */
const COMMON_FIELDS = [
  'format',
  'stamp',
  'type',
  'revision',
  'keyHash',
  'cache',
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
  return Object.fromEntries(COMMON_FIELDS.map((field) => [field, manifest[field]])) as Pick<
    Common,
    (typeof COMMON_FIELDS)[number]
  >;
}

export function phaseOf(manifest: Manifest): Phase {
  const common = commonOf(manifest);
  return Object.fromEntries(
    Object.entries(manifest).filter(([name]) => !(name in common)),
  ) as unknown as Phase;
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

export function lastFew(...generations: ShardSet[]): ShardSet[] {
  return generations.slice(-REMEMBERED).map(({ id, shards }) => ({ id, shards }));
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

/** Whether the collector has work to do for a key, apart from its own life. */
export function hasLeftovers(manifest: Common): boolean {
  return awaitsReplicas(manifest) || manifest.remains !== null;
}

export function encodeManifest(manifest: StoredManifest): Bytes {
  const { retired, dropped, unconfirmed } = manifest;
  return JSON.stringify({
    ...manifest,
    retired: [...retired, ...dropped],
    dropped: undefined,
    unconfirmed: unconfirmed.length > 0 ? unconfirmed : undefined,
  }) as Bytes;
}

function isDropped(generation: Generation): generation is Dropped {
  return 'fenceMs' in generation;
}

function fromFormat2(parsed: StoredManifest): StoredManifest {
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

/** Undefined if `stored` is not a manifest. */
export function decodeManifest(stored: Bytes, key: Bytes): StoredManifest | undefined {
  const parsed = parseRecord<StoredManifest>('collection', stored, quoted(key), isSound);
  if (!parsed) return undefined;
  const manifest = parsed.format === 1 ? fromFormat1(parsed) : fromFormat2(parsed);
  if (manifest.keyHash === hashField(key)) return manifest;
  throw new KeyshardError(
    'LAYOUT_DAMAGED',
    `${quoted(key)} holds the fence of another sharded key, whose data has not moved with it. Rename it back.`,
  );
}

/** Whether a generation is part of this key, or was lately and came to its proper end. */
export function mentions(manifest: Manifest, id: string): boolean {
  return [...generationsWithData(manifest), ...manifest.cleaned].some((generation) => generation.id === id);
}

/** Whether a generation was lately in use when the key was deleted. */
export function hasEnded(manifest: Manifest, id: string): boolean {
  return manifest.ended.some((generation) => generation.id === id);
}
