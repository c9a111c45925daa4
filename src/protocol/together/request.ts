import { fenceStartFor } from '../../layout/kinds';
import {
  encodeManifest,
  type Generation,
  isDraining,
  isInOneSlot,
  type Manifest,
} from '../../layout/manifest';
import { KeyNames } from '../../layout/names';
import type { Layout } from '../../layout/stored-key';
import { type Bytes, toText } from '../../redis/bytes';
import type { Arg, Delivery } from '../../redis/command';
import type { Connection } from '../../redis/connection';
import { ErrorInScript } from '../../redis/failures';
import type { Reply } from '../../redis/replies';
import type { MemoryUse, Script } from '../../redis/script';
import { slotOf } from '../../redis/slots';
import type { CursorStamps } from '../cursors';
import { REVIVE, scriptFor, TOUCH_FENCES } from './library';

// Writes the keys and arguments of a script of the library, and reads its reply. core.ts gives their layout.

/**
 * - `CALL`: one command, which fails as too big rather than hold the server for long.
 * - `STEP`: one command, whose size the caller has bounded.
 * - `TRANSACTION`: all the commands of a transaction.
 * - `SCRIPT`: a script of the user's.
 * - `GUARDED`: some commands of a transaction, after a guard has made sure of its keys.
 */
export type Mode = 'CALL' | 'STEP' | 'TRANSACTION' | 'SCRIPT' | 'GUARDED';

/**
 * The layout that a key gets if a sharded key is renamed to it. `from` is how the renamed key's fence started, before
 * any rename in the same script.
 */
export interface Arrival {
  readonly from: Bytes;
  readonly manifest: Manifest;
}

/** A key that a script's commands name. */
export interface ScriptKey {
  readonly name: Bytes;
  /** Null if it is taken to be plain. */
  readonly layout: Layout | null;
  /** It is outside the client's `keys` option, so it counts as plain whatever it holds. */
  readonly isUnchecked?: boolean;
  /** An earlier script of the same transaction has used it. */
  readonly wasUsed?: boolean;
  /** For a script of the user's that may scan it. */
  readonly stamps?: CursorStamps | undefined;
  /** For the new name in a rename: the layouts that it may get, and its stored manifest, which they would replace. */
  readonly renames?: { readonly stored: Bytes; readonly arrivals: readonly Arrival[] };
}

export interface ScriptRequest {
  readonly script: Script;
  readonly keys: Bytes[];
  readonly args: Arg[];
}

/** What a script has done to a key's life. The TTLs are replies of PTTL and PEXPIRETIME. */
export interface LifeChange {
  readonly name: Bytes;
  /** The start of its fence now. Empty if it has none. */
  readonly fence: Bytes;
  /** It was deleted or emptied, and only its fence is left. */
  readonly isEmpty: boolean;
  readonly ttlBefore: number;
  readonly ttl: number;
  readonly deadline: number;
  /** One of its fields has got a TTL, which its manifest does not say. */
  readonly gotFieldTtl: boolean;
}

export interface Outcome {
  readonly results: (Reply | ErrorInScript)[];
  readonly changes: LifeChange[];
}

/** Whether one script can reach all of a key's elements, and finds each in exactly one part. */
export function isTogether({ key, manifest }: Layout): boolean {
  if (isDraining(manifest)) return true;
  // Until a key of format 1 is upgraded, which a replica cannot do, its TTL is not on its fence.
  const hasOldTtl = manifest.format === 1 && manifest.horizon.deadline !== null;
  if (manifest.phase !== 'rest' || !manifest.home || hasOldTtl) return false;
  return isInOneSlot(manifest.home) || !key.connection.obeysSlots;
}

/** How many names of shards a script has to be given for this key, since it cannot build them. */
export function namesToPass({ manifest }: Layout): number {
  return manifest.phase === 'rest' && !isInOneSlot(manifest.home!) ? manifest.home!.shards : 0;
}

/**
 * A script's undeclared keys may be on either node while their slot migrates. Declaring a key that never exists makes
 * both nodes turn the script away until the slot has arrived.
 */
export function keysThatWaitForTheSlot({ isCluster }: Connection, names: KeyNames): Bytes[] {
  return isCluster ? [names.absent] : [];
}

/** Shards in one slot are a prefix and a count. Any others are added to `declared`, and found there by number. */
function describeShards(names: KeyNames, generation: Generation, declared: Bytes[]): object {
  const count = generation.shards;
  if (isInOneSlot(generation)) return { count, prefix: names.prefixOf(generation) };
  const first = declared.length + 1;
  for (const name of names.dataKeys(generation)) declared.push(name);
  return { count, first };
}

/** The shards that a drain's source is still being renamed from. Only a replica gives a layout that has any. */
function formerShards({ unfinished }: Layout): Generation | undefined {
  return unfinished?.phase === 'switching' ? unfinished.transfer?.from.generation : undefined;
}

function describeLayout(
  names: KeyNames,
  manifest: Manifest,
  stored: Bytes,
  declared: Bytes[],
  former?: Generation,
): object {
  const common = { type: manifest.type, fence: fenceStartFor(stored), fieldTtls: manifest.fieldTtls };
  if (!('target' in manifest)) return { ...common, home: describeShards(names, manifest.home!, declared) };
  const formerly = former && describeShards(names, former, declared);
  const source = { ...describeShards(names, manifest.source, declared), formerly };
  return { ...common, source, home: describeShards(names, manifest.target, declared) };
}

/** A key's description, in JSON. JSON.stringify keeps a byte of 128 or more as it is, so Lua reads the same bytes. */
function describeKey(
  { name, layout, isUnchecked, wasUsed, stamps, renames }: ScriptKey,
  use: MemoryUse,
  declared: Bytes[],
): Bytes {
  const former = layout ? formerShards(layout) : undefined;
  // A layout with former shards came from a replica, which may since have become a primary. A write is given no layout,
  // so that the script refuses it, and its caller finishes the renaming first.
  const isUsable = layout && (!former || use === 'reads');
  const layouts = isUsable
    ? [describeLayout(layout.key.names, layout.manifest, layout.stored, declared, former)]
    : [];
  const isSharded = layout !== null;
  const revived = wasUsed ? layout?.stored : undefined;
  if (!renames) return JSON.stringify({ layouts, isSharded, isUnchecked, revived, stamps }) as Bytes;

  const names = new KeyNames(name);
  for (const { from, manifest } of renames.arrivals) {
    const stored = encodeManifest(manifest);
    layouts.push({ ...describeLayout(names, manifest, stored, declared), from, manifest: stored });
  }
  declared.push(names.manifest);
  return JSON.stringify({
    layouts,
    isSharded,
    revived,
    stamps,
    manifest: renames.stored,
    manifestAt: declared.length,
  }) as Bytes;
}

const descriptions = new WeakMap<Layout, Bytes>();

/** As `describeKey`. Most keys have the same description in every call, and that is worked out once. */
function descriptionOf(key: ScriptKey, use: MemoryUse, declared: Bytes[]): Bytes {
  const { layout, renames, wasUsed, stamps } = key;
  if (!layout || renames || wasUsed || stamps || layout.unfinished || namesToPass(layout) > 0) {
    return describeKey(key, use, declared);
  }
  if (!descriptions.has(layout)) descriptions.set(layout, describeKey(key, use, declared));
  return descriptions.get(layout)!;
}

/** Commands as `commandsFrom` in core.ts reads them. */
export function commandList(commands: readonly (readonly Arg[])[]): Arg[] {
  const list: Arg[] = [];
  for (const words of commands) {
    list.push(words.length);
    for (const word of words) list.push(word);
  }
  return list;
}

/** The KEYS of a script of the library, and its ARGV up to the last description. */
export function describeKeys(
  connection: Connection,
  { mode, use }: { mode: Mode; use: MemoryUse },
  keys: readonly ScriptKey[],
): Omit<ScriptRequest, 'script'> {
  const declared = keys.map(({ name }) => name);
  const args: Arg[] = [mode, keys.length, ...keys.map((key) => descriptionOf(key, use, declared))];
  if (connection.isCluster) {
    const { name, layout } = keys[0]!;
    declared.push(...keysThatWaitForTheSlot(connection, layout?.key.names ?? new KeyNames(name)));
  }
  return { keys: declared, args };
}

/** `keys` are distinct, and each of `commands` is its name and its arguments. */
export function requestFor(
  connection: Connection,
  manner: { mode: Mode; use: MemoryUse },
  keys: readonly ScriptKey[],
  commands: readonly (readonly Arg[])[],
): ScriptRequest {
  const { use } = manner;
  const described = describeKeys(connection, manner, keys);
  const names = commands.map(([commandName]) => commandName as string);
  if (keys.some((key) => key.wasUsed && key.layout)) names.push(REVIVE);
  if (use !== 'reads' && keys.some(({ layout }) => layout && isDraining(layout.manifest))) {
    names.push(TOUCH_FENCES);
  }
  const args = described.args.concat(commandList(commands));
  return { script: scriptFor(use, names), keys: described.keys, args };
}

export function changesIn(reply: unknown): LifeChange[] {
  const changes = reply as [Bytes, Bytes, ...unknown[]][];
  return changes.map(([name, fence, isEmpty, ttlBefore, ttl, deadline, gotFieldTtl]) => ({
    name,
    fence,
    isEmpty: Number(isEmpty) === 1,
    ttlBefore: Number(ttlBefore),
    ttl: Number(ttl),
    deadline: Number(deadline),
    gotFieldTtl: gotFieldTtl !== undefined,
  }));
}

export function outcomeIn(reply: unknown): Outcome {
  const [results, changes] = reply as [([Reply] | Bytes)[], unknown];
  return {
    results: results.map((result) =>
      typeof result === 'string' ? new ErrorInScript(toText(result)) : result[0],
    ),
    changes: changesIn(changes),
  };
}

/** Sends the request at once, before it returns. It rejects with a refusal if a key is not as described. */
export function sendRequest(
  connection: Connection,
  { script, keys, args }: ScriptRequest,
  delivery?: Delivery,
): Promise<Outcome> {
  const slot = connection.isCluster ? slotOf(keys[0]!) : 0;
  return connection.run(script, slot, keys, args, delivery).then(outcomeIn);
}
