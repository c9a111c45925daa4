import { KeyshardError } from '../errors';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Arg } from '../redis/command';
import { Connection } from '../redis/connection';
import { commandLine, quoted } from '../redis/quoting';
import type { Script } from '../redis/script';
import { decodeManifest, encodeManifest, type Manifest, NEVER_MOVED, restsOnPlain } from './manifest';
import * as scripts from './manifest-scripts';
import { KeyNames } from './names';
import { hashField } from './routing';

/** A key's manifest as it was at one instant. */
export interface Layout {
  readonly key: StoredKey;
  readonly manifest: Manifest;
  /** The manifest's exact bytes; empty if there is none. */
  readonly stored: Bytes;
  /** What TYPE said of the user's key. */
  readonly keyType: string;
}

/** The manifest and the user's key, read together and not yet checked against each other. */
export interface Snapshot {
  readonly stored: Bytes | null;
  readonly keyType: string;
  readonly hasTtl: boolean;
  readonly inFence: Bytes | null;
}

export interface LoadOptions {
  /** Read the fence even while a runner may be watching its idle time. */
  thorough?: boolean;
  /** Reject, rather than wait, while the key's slot is migrating. */
  impatient?: boolean;
}

const RESTORE_ATTEMPTS = 10;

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
    const connection = Connection.of(client);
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

  async snapshot({ thorough = false, impatient = false }: LoadOptions = {}): Promise<Snapshot> {
    const [stored, keyType, ttl, inFence] = await this.connection[impatient ? 'runOnce' : 'run']<
      [Bytes | null, Bytes, number, Bytes | null]
    >(scripts.load, this.names.slot, [this.name, this.names.manifest], [thorough ? 1 : 0]);
    return { stored, keyType, hasTtl: Number(ttl) >= 0, inFence };
  }

  async load(options?: LoadOptions): Promise<Layout> {
    for (let attempt = 1; ; attempt++) {
      const snapshot = await this.snapshot(options);
      const surviving = snapshot.stored ?? snapshot.inFence;
      const manifest = surviving === null ? this.neverMoved : decodeManifest(surviving, this.name);
      if (!manifest) throw this.damaged('its manifest is not readable');
      const damage = findDamage(snapshot, manifest);
      if (!damage) return { key: this, manifest, stored: surviving ?? NO_BYTES, keyType: snapshot.keyType };
      if (!manifest.cache || attempt === RESTORE_ATTEMPTS) throw this.damaged(damage);
      await this.run(scripts.restoreEvicted, [surviving!, manifest.type as Bytes]);
    }
  }

  /**
   * Stores `next` if nothing changed since `layout`, by a script that starts with SWAP. After a lost race
   * it checks the key, so that damage is an error and not an endless retry.
   */
  async swap(
    layout: Layout,
    next: Manifest,
    script = scripts.swap,
    keys: Bytes[] = [],
    args: Arg[] = [],
  ): Promise<boolean> {
    const fenced = restsOnPlain(layout.manifest) ? 0 : 1;
    const swapped =
      Number(await this.run(script, [layout.stored, fenced, encodeManifest(next), ...args], keys)) === 1;
    if (!swapped) await this.load({ thorough: true });
    return swapped;
  }

  damaged(what: string): KeyshardError {
    return new KeyshardError(
      'LAYOUT_DAMAGED',
      `${this.label} is damaged: ${what}. Its shards have not been touched. Run ${this.command('repair')}.`,
    );
  }
}

export function findDamage(snapshot: Snapshot, manifest: Manifest): string | undefined {
  const { stored, keyType, hasTtl, inFence } = snapshot;
  if (stored === null) return inFence === null ? undefined : 'its manifest was removed';
  if (restsOnPlain(manifest))
    return inFence === null ? undefined : 'it is fenced, though its manifest says plain';
  if (keyType === 'none') return 'its fence was removed by a raw DEL or EXPIRE';
  if (inFence !== stored) return `its fence was replaced by a ${keyType}`;
  return hasTtl ? 'a raw EXPIRE gave its fence a TTL' : undefined;
}
