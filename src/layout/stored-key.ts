import { connectionOf } from '../adapters/connection-of';
import { KeyshardError } from '../errors';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Arg } from '../redis/command';
import type { Connection } from '../redis/connection';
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
  /** As it will be once `unfinished` has been seen to. */
  readonly manifest: Manifest;
  /** What is stored, if that is a switch under way, or names shards of a key that is gone. */
  readonly unfinished?: StoredManifest;
  /** The manifest's exact bytes; empty if there is none. */
  readonly stored: Bytes;
  readonly isFenced: boolean;
  /** What TYPE says of the user's key. */
  readonly keyType: string;
  /** The user's key's own. */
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
  readonly inFence: Bytes | null;
}

export interface LoadOptions {
  /** Reject, rather than wait, while the key's slot is migrating. */
  impatient?: boolean;
}

const RESTORE_ATTEMPTS = 10;

/** When a manifest expires, as SWAPS takes it. It outlasts all that it names. */
function expiryOf(manifest: StoredManifest): Arg {
  return namesNothing(manifest) ? 'DAY' : '';
}

/** Whether a key has no data beside it, of this life or an earlier one. */
export function namesNothing(manifest: StoredManifest): boolean {
  return restsOnPlain(manifest) && manifest.retired.length === 0 && !hasLeftovers(manifest);
}

/** The arguments of one compare-and-swap. */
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
    const [stored, keyType, left, deadline, inFence] = await this.connection[impatient ? 'runOnce' : 'run']<
      [Bytes | null, Bytes, number, number | null, Bytes | null]
    >(scripts.load, this.names.slot, [this.name, this.names.manifest]);
    const ttl = deadline === null ? null : { leftMs: Number(left), deadline: Number(deadline) };
    return { stored, keyType, ttl, inFence };
  }

  /** For those who only look. Whoever changes the key or its elements starts from `tended`. */
  async load(options?: LoadOptions): Promise<Layout> {
    for (let attempt = 1; ; attempt++) {
      const snapshot = await this.snapshot(options);
      const surviving = snapshot.stored ?? snapshot.inFence;
      const manifest = surviving === null ? this.neverMoved : decodeManifest(surviving, this.name);
      if (!manifest) throw this.damaged('its manifest is not readable');
      const damage = findDamage(snapshot, manifest);
      if (!damage) return this.layoutOf(snapshot, manifest);
      const mayHaveGoneByItself =
        snapshot.stored === null && (manifest.cache || typeof manifest.horizon.at === 'number');
      if (!mayHaveGoneByItself || attempt === RESTORE_ATTEMPTS) throw this.damaged(damage);
      await this.run(scripts.restoreManifest, []);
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
    return Number(await this.run(script, [...swapArgs(layout, next), ...args], keys)) === 1;
  }

  private layoutOf({ stored, keyType, ttl, inFence }: Snapshot, manifest: StoredManifest): Layout {
    const layout = { key: this, stored: stored ?? NO_BYTES, isFenced: inFence !== null, keyType, ttl };
    const outcome = manifest.phase === 'switching' ? revise(manifest, manifest.then) : manifest;
    if (inFence === null && !restsOnPlain(outcome)) {
      return { ...layout, manifest: revise(outcome, PLAIN, onDeletion(outcome)), unfinished: manifest };
    }
    if (outcome === manifest) return { ...layout, manifest: outcome };
    return {
      ...layout,
      manifest: outcome,
      unfinished: manifest,
      keyType: inFence !== null && restsOnPlain(outcome) ? 'none' : keyType,
    };
  }

  damaged(what: string): KeyshardError {
    return new KeyshardError(
      'LAYOUT_DAMAGED',
      `${this.label} is damaged: ${what}. Its shards have not been touched. Run ${this.command('repair')}.`,
    );
  }
}

/** A fence that is gone or replaced is no damage: the key was deleted, or has expired. */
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
