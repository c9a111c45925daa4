import { connectionOf } from '../adapters/connection-of';
import { KeyshardError } from '../errors';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Arg } from '../redis/command';
import type { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';
import { commandLine, quoted } from '../redis/quoting';
import type { Script } from '../redis/script';
import {
  decodeManifest,
  encodeManifest,
  hasLeftovers,
  type Manifest,
  NEVER_MOVED,
  onDeletion,
  PLAIN,
  restsOnPlain,
  revise,
  type StoredManifest,
} from './manifest';
import * as scripts from './manifest-scripts';
import { KeyNames } from './names';
import { hashField } from './routing';

/** A key's manifest as it was at one instant. */
export interface Layout {
  readonly key: StoredKey;
  /** The manifest to go by. If there is an `unfinished` one, this is what will be stored once that is finished. */
  readonly manifest: Manifest;
  /** The stored manifest, if it needs finishing: a switch is under way, or the key is gone and its shards are not. */
  readonly unfinished?: StoredManifest;
  /** The manifest's exact bytes; empty if there is none. */
  readonly stored: Bytes;
  /** Whether a fence stands at the user's key. */
  readonly isFenced: boolean;
  /** What TYPE says of the user's key. */
  readonly keyType: string;
  /** The TTL of the user's key. A sharded key's TTL is that of its fence. */
  readonly ttl: Ttl | null;
}

export interface Ttl {
  readonly leftMs: number;
  /** Epoch milliseconds. */
  readonly deadline: number;
}

/** The manifest and the user's key, read together and not yet checked against each other. */
export interface Snapshot {
  readonly stored: Bytes | null;
  readonly keyType: string;
  readonly ttl: Ttl | null;
  /** The copy of the manifest in the key's fence. Null if there is no fence. */
  readonly inFence: Bytes | null;
}

export interface LoadOptions {
  /** Reject, rather than wait, while the key's slot is migrating. */
  impatient?: boolean;
}

type LoadReply = [
  stored: Bytes | null,
  keyType: Bytes,
  leftMs: number,
  deadline: number | null,
  inFence: Bytes | null,
];

const RESTORE_ATTEMPTS = 10;

/**
 * When a manifest expires, as the swap scripts take it. One that names any data never expires, or that data would be
 * lost.
 */
function expiryOf(manifest: StoredManifest): Arg {
  return namesNothing(manifest) ? 'DAY' : '';
}

/** The name of the type that the application sees at a key, sharded or not; 'none' if there is no key. */
export function typeNameOf({ manifest, keyType }: Layout): string {
  return restsOnPlain(manifest) ? keyType : manifest.type!;
}

/** Whether a manifest names no data: no shards, no old copies, and nothing left from a deletion or a rename. */
export function namesNothing(manifest: StoredManifest): boolean {
  return restsOnPlain(manifest) && manifest.retired.length === 0 && !hasLeftovers(manifest);
}

/** The four arguments of one compare-and-swap, as SWAPS in manifest-scripts.ts takes them. */
export function swapArgs(layout: Layout, next: StoredManifest): Arg[] {
  return [layout.stored, Number(layout.isFenced), encodeManifest(next), expiryOf(next)];
}

/** One user key: loads its manifest and replaces it by compare-and-swap. */
export class StoredKey {
  readonly names: KeyNames;

  constructor(
    readonly connection: Connection,
    readonly name: Bytes,
  ) {
    this.names = new KeyNames(name);
  }

  static of(client: RedisClient, key: string | Buffer): StoredKey {
    const connection = connectionOf(client);
    return new StoredKey(connection, connection.fullKey(key));
  }

  get label(): string {
    return quoted(this.name);
  }

  /** What an absent manifest means. */
  get neverMoved(): Manifest {
    return { ...NEVER_MOVED, keyHash: hashField(this.name) };
  }

  /** The command line to show in a remedy. */
  command(command: string, flags?: string): string {
    return `\`${commandLine(command, this.name, flags)}\``;
  }

  /** Runs a script whose first two keys are the user's key and the manifest. */
  run<Reply>(script: Script, args: Arg[], moreKeys: Bytes[] = []): Promise<Reply> {
    return this.connection.run(script, this.names.slot, [this.name, this.names.manifest, ...moreKeys], args);
  }

  async snapshot({ impatient = false }: LoadOptions = {}): Promise<Snapshot> {
    const { connection, names } = this;
    const keys = [this.name, names.manifest];
    const reply = impatient
      ? connection.runOnce<LoadReply>(scripts.load, names.slot, keys)
      : connection.run<LoadReply>(scripts.load, names.slot, keys);
    const [stored, keyType, leftMs, deadline, inFence] = await reply;
    const ttl = deadline === null ? null : { leftMs: Number(leftMs), deadline: Number(deadline) };
    return { stored, keyType, ttl, inFence };
  }

  /**
   * Reads the key's layout, and leaves unfinished work as it is. That suits callers who only look. One that changes
   * the key or its elements uses `tended` in protocol/upkeep.ts, which finishes such work first.
   */
  async load(options?: LoadOptions): Promise<Layout> {
    for (let attempt = 1; ; attempt++) {
      const snapshot = await this.snapshot(options);
      const surviving = snapshot.stored ?? snapshot.inFence;
      const manifest = surviving === null ? this.neverMoved : decodeManifest(surviving, this.name);
      if (!manifest) throw this.damaged('its manifest is not readable');
      const damage = findDamage(snapshot, manifest);
      if (!damage) return this.layoutOf(snapshot, manifest);
      // A manifest can be evicted if the user allows that, and can expire if an earlier release gave it a TTL.
      const mayHaveGoneByItself =
        snapshot.stored === null && (manifest.cache || typeof manifest.horizon.at === 'number');
      if (!mayHaveGoneByItself || attempt === RESTORE_ATTEMPTS) throw this.damaged(damage);
      try {
        await this.run(scripts.restoreManifest, []);
      } catch (error) {
        // Neither a replica nor a read-only user can put the manifest back, so use the copy in the fence.
        if (!isReplyError(error, 'READONLY', 'NOPERM')) throw error;
        return this.layoutOf({ ...snapshot, stored: surviving }, manifest);
      }
    }
  }

  /** Stores `next` if nothing changed since `layout`, by a script that starts with SWAP. */
  async swap(
    layout: Layout,
    next: StoredManifest,
    script = scripts.swap,
    keys: Bytes[] = [],
    args: Arg[] = [],
  ): Promise<boolean> {
    const reply = await this.run(script, [...swapArgs(layout, next), ...args], keys);
    return Number(reply) === 1;
  }

  private layoutOf({ stored, keyType, ttl, inFence }: Snapshot, manifest: StoredManifest): Layout {
    const isFenced = inFence !== null;
    const layout = { key: this, stored: stored ?? NO_BYTES, isFenced, keyType, ttl };
    const outcome = manifest.phase === 'switching' ? revise(manifest, manifest.then) : manifest;

    // Shards without a fence are those of a key that was deleted or has expired.
    if (!isFenced && !restsOnPlain(outcome)) {
      return { ...layout, manifest: revise(outcome, PLAIN, onDeletion(outcome)), unfinished: manifest };
    }
    if (manifest.phase !== 'switching') return { ...layout, manifest };

    // A switch that ends with no shards removes the fence, so the key counts as gone already.
    const isBeingRemoved = isFenced && restsOnPlain(outcome);
    return { ...layout, manifest: outcome, unfinished: manifest, keyType: isBeingRemoved ? 'none' : keyType };
  }

  damaged(what: string): KeyshardError {
    return new KeyshardError(
      'LAYOUT_DAMAGED',
      `${this.label} is damaged: ${what}. Its shards have not been touched. Run ${this.command('repair')}.`,
    );
  }
}

/**
 * Says how a key's fence and its manifest disagree, if they do. A fence that is gone or replaced is no damage: the
 * key was deleted, or has expired.
 */
export function findDamage(
  { stored, inFence }: Pick<Snapshot, 'stored' | 'inFence'>,
  manifest: StoredManifest,
): string | undefined {
  if (inFence === null || inFence === stored) return undefined;
  if (stored === null) return 'its manifest was removed';
  return restsOnPlain(manifest)
    ? 'it is fenced, though its manifest says plain'
    : 'its fence and its manifest differ';
}
