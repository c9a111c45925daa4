import {
  DELETIONS,
  EXPIRIES,
  KNOWN,
  ON_HASHES,
  ON_SETS,
  ON_SORTED_SETS,
  ON_STRINGS,
  READS_LIFE,
  RENAMES,
  SCRIPTS,
  SORTS,
} from '../../commands/command-lists';
import { GUARD_MARK } from '../../execute/guards';
import { REFUSAL_MARK } from '../../execute/refusals';
import { kindOf } from '../../layout/kinds';
import { parseCompanion } from '../../layout/names';
import type { StoredKey } from '../../layout/stored-key';
import { sum } from '../../quantities';
import { type Bytes, NO_BYTES, toBytes, toName, toText } from '../../redis/bytes';
import { effectOf, keysOf } from '../../redis/command-keys';
import type { Connection } from '../../redis/connection';
import { unlessBlocked } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import { type SeenCommand, unescapeWord } from '../../redis/monitor';
import type { Primary } from '../../redis/nodes';
import { neutralize, printable } from '../../redis/quoting';
import { joiningRuns } from '../../redis/shared-runs';
import { spellerOf } from '../../redis/spelling';
import { SeenSorts } from './seen-sorts';

/** The keys that a change would take away from old code. */
export interface Watched {
  /** If it is one key. */
  readonly key?: Bytes;
  readonly matches: (key: Bytes) => boolean;
  /** The types that it changes. A pattern may match others, such as a lock beside each cart. */
  readonly types: readonly string[];
  /** True for collections, which `withSharding` and the proxy go on serving. */
  readonly staysNative: boolean;
  /** For those: whether their shards will be together. By default they will on one server. */
  readonly together?: boolean;
}

export interface DirectCaller {
  address: string;
  /** As set by CLIENT SETNAME, or ''. */
  name: string;
  command: string;
  calls: number;
  /** One of the keys that it named. */
  key: string | Buffer;
  /** For a rename: a name that it gave to such a key. */
  renamedTo?: string | Buffer;
}

/** They mean the same before and after, or only look at a key from outside. */
const HARMLESS = new Set([
  ...DELETIONS,
  ...EXPIRIES.keys(),
  ...READS_LIFE,
  'DEBUG',
  'MEMORY',
  'OBJECT',
  'PERSIST',
  'TYPE',
]);
const COMMANDS_OF: Partial<Record<string, ReadonlySet<string>>> = {
  hash: ON_HASHES,
  set: ON_SETS,
  zset: ON_SORTED_SETS,
  string: ON_STRINGS,
};
/** Follows the name of a command that was sent inside a transaction. */
export const IN_MULTI = ' in MULTI';
/** Follows the name of an upgraded client's script, for a key that is not among its KEYS. */
export const UNDECLARED = ' with an undeclared key';
const MAX_CALLERS = 1000;
const MAX_KEYS_OF_A_CALLER = 50;

/** One command as MONITOR showed it, or a script with the commands that it ran. */
interface SeenCall {
  readonly client: string;
  readonly command: string;
  /** The keys on which it has been counted. */
  readonly counted: Set<Bytes>;
}

/** How often one client sent one command, by key. */
interface Tally {
  readonly address: string;
  readonly command: string;
  readonly calls: Map<Bytes, number>;
}

function isChangedKind(kind: string): boolean {
  return kind === 'sharded key' || kind === 'split object' || kind === 'chunked string';
}

export function nameIn(command: string): string {
  return command.replace(IN_MULTI, '').replace(UNDECLARED, '');
}

/** A command that keyshard does not know is taken to have its key first, as most do. */
function keysNamedBy(words: string[]): Bytes[] {
  const keys = keysOf(words);
  const isUnknown = keys.length === 0 && !KNOWN.has(words[0]!.toUpperCase());
  return (isUnknown ? words.slice(1, 2) : keys).map(unescapeWord);
}

export function watchedKey({ name }: StoredKey, type: string, { together }: { together: boolean }): Watched {
  return { key: name, matches: (key) => key === name, types: [type], staysNative: true, together };
}

const clientLists = joiningRuns<Map<string, string>>();

/** The names of a node's clients, by address. Migrations that are rehearsed together share one reading. */
function clientNames(connection: Connection, node: Primary): Promise<Map<string, string>> {
  return clientLists(connection, toBytes(node.address), async () => {
    const list = await unlessBlocked(connection.send<Bytes>(node, 'CLIENT', ['LIST']));
    const clients = toText(list ?? NO_BYTES).matchAll(/ addr=(\S+) .*? name=(\S*) /g);
    return new Map(Array.from(clients, ([, address, name]) => [address!, neutralize(name!)]));
  });
}

/** The command inside one of keyshard's guards, whose words are EVAL, the script, a count, that many keys, and the command. */
function commandInGuard(words: string[]): string | undefined {
  return words[1]?.startsWith(GUARD_MARK) ? words[3 + Number(words[2])] : undefined;
}

/** Picks the direct calls out of one server's MONITOR lines. It keeps names of keys and commands, and no value. */
export class DirectCalls {
  /** Calls on keys that match, of whatever type, and sorts that may read such keys. */
  seen = 0;
  hasLeftSomeOut = false;
  private readonly admitted = new Map<string, number>();
  private readonly names = new Map<string, string>();
  private readonly tallies = new Map<string, Tally>();
  /** By the id of a tally of renames: the last new name that it gave to a key that matches. */
  private readonly newNames = new Map<string, Bytes>();
  private readonly inTransaction = new Set<string>();
  private readonly sorts: SeenSorts;
  /** A script's own commands follow its line, and do not say whose they are. */
  private script: SeenCall | undefined;

  constructor(
    private readonly connection: Connection,
    private readonly watched: Watched,
    private readonly isOnReplica = false,
  ) {
    this.sorts = new SeenSorts(connection, watched);
  }

  see({ database, client, words }: SeenCommand): void {
    if (client === 'lua') {
      if (this.script) this.count(this.script, database, words);
      return;
    }
    const name = words[0]!.toUpperCase();
    this.followClient(client, name, words);
    const command = this.directCommandIn(client, name, words);
    const call = command === undefined ? undefined : { client, command, counted: new Set<Bytes>() };
    this.script = SCRIPTS.has(name) ? (call ?? this.undeclaredUseBy(client, name, words)) : undefined;
    if (call) this.count(call, database, words);
  }

  /** A script that survives a split does so only on the keys that it declares. */
  private undeclaredUseBy(client: string, name: string, words: string[]): SeenCall | undefined {
    if (spellerOf(words[0]!) !== 'shards that are together') return undefined;
    return { client, command: name + UNDECLARED, counted: new Set(keysNamedBy(words)) };
  }

  /** Notes whether a client is in a transaction, and what it calls itself. */
  private followClient(client: string, name: string, words: string[]): void {
    if (name === 'MULTI') this.inTransaction.add(client);
    if (name === 'EXEC' || name === 'DISCARD') this.inTransaction.delete(client);
    const setsName = name === 'CLIENT' && words[1]?.toUpperCase() === 'SETNAME';
    if (setsName && this.names.size < MAX_CALLERS) {
      this.names.set(client, printable(unescapeWord(words[2] ?? '')));
    }
  }

  /** The name to report a command under. Undefined if the change would do it no harm. */
  private directCommandIn(client: string, name: string, words: string[]): string | undefined {
    const { staysNative, together = !this.connection.obeysSlots } = this.watched;
    const speller = spellerOf(words[0]!);
    if (speller === 'keyshard') {
      const tellsOfRefusal = name === 'HEXISTS' && words[2]?.startsWith(REFUSAL_MARK);
      return tellsOfRefusal ? words[2]!.slice(REFUSAL_MARK.length) : undefined;
    }
    const survives = speller === 'any shards' || (speller === 'shards that are together' && together);
    if (survives && staysNative) return undefined;
    // A replica's writes come from its primary, which spells some in its own way, and is watched itself.
    if (this.isOnReplica && effectOf(name) === 'writes') return undefined;

    const isScript = SCRIPTS.has(name);
    const meant = (isScript ? commandInGuard(words) : undefined) ?? name;
    const isInTransaction = this.inTransaction.has(client);
    // Spread shards would refuse an upgraded client's DEL inside a transaction.
    if (HARMLESS.has(meant) && speller !== 'shards that are together') return undefined;
    // keyshard puts a script of the application's into a transaction of its own.
    return isInTransaction && !SCRIPTS.has(meant) ? meant + IN_MULTI : meant;
  }

  /** `isChanged` says whether to count the keys that have been changed already, or those that have not. `node` knows their names. */
  async callers(isChanged: boolean, node?: Primary): Promise<DirectCaller[]> {
    const { connection, watched } = this;
    const tallies = [...this.tallies.values()];
    const keys = [...new Set(tallies.flatMap(({ calls }) => [...calls.keys()]))];
    const kinds = new Map(
      await fanOutOver(keys, async (key) => [key, await kindOf(connection, key)] as const),
    );
    const counts = (key: Bytes, command: string): boolean => {
      const kind = kinds.get(key)!;
      if (isChanged) return isChangedKind(kind);
      if (kind !== 'none') return watched.types.includes(kind);
      return (
        watched.key !== undefined || watched.types.some((type) => COMMANDS_OF[type]!.has(nameIn(command)))
      );
    };
    const byName = tallies.flatMap(({ address, command, calls }) => {
      const own = [...calls].filter(([key]) => counts(key, command));
      if (own.length === 0) return [];
      return [{ address, command, calls: sum(own.map(([, count]) => count)), key: own[0]![0] }];
    });
    const byPattern = await this.sorts.readers((kind) =>
      isChanged ? isChangedKind(kind) : watched.types.includes(kind),
    );
    const found = [...byName];
    for (const reader of byPattern) {
      const isListed = found.some(
        ({ address, command }) => address === reader.address && command === reader.command,
      );
      if (!isListed) found.push(reader);
    }
    const names = node && found.length > 0 ? await clientNames(connection, node) : undefined;
    return found.map(({ address, command, calls, key }) => {
      const name = names?.get(address) ?? this.names.get(address) ?? '';
      const newName = this.newNames.get(`${address} ${command}`);
      return {
        address,
        name,
        command,
        calls,
        key: toName(key),
        ...(newName && { renamedTo: toName(newName) }),
      };
    });
  }

  /** Each command has a quota, so that calls on look-alikes of other types crowd out no real caller. */
  private admit(id: string, address: string, command: string): void {
    const admitted = this.admitted.get(command) ?? 0;
    if (admitted === MAX_CALLERS) {
      this.hasLeftSomeOut = true;
      return;
    }
    this.admitted.set(command, admitted + 1);
    this.tallies.set(id, { address, command, calls: new Map() });
  }

  private count({ client, command, counted }: SeenCall, database: number, words: string[]): void {
    if (database !== this.connection.database) return;
    if (SORTS.has(words[0]!.toUpperCase())) {
      const mayReadWatched = this.sorts.note(client, command, words.slice(1).map(unescapeWord));
      if (mayReadWatched) this.seen++;
    }
    for (const key of keysNamedBy(words)) {
      if (counted.has(key) || !this.watched.matches(key) || parseCompanion(key)) continue;
      counted.add(key);
      this.seen++;
      const id = `${client} ${command}`;
      if (!this.tallies.has(id)) this.admit(id, client, command);
      const calls = this.tallies.get(id)?.calls;
      if (calls && (calls.has(key) || calls.size < MAX_KEYS_OF_A_CALLER)) {
        calls.set(key, (calls.get(key) ?? 0) + 1);
      }
    }
    this.noteRename(`${client} ${command}`, words);
  }

  private noteRename(id: string, words: string[]): void {
    if (!RENAMES.has(words[0]!.toUpperCase()) || !this.tallies.has(id)) return;
    const [from, to] = keysNamedBy(words);
    if (to !== undefined && this.watched.matches(from!)) this.newNames.set(id, to);
  }
}
