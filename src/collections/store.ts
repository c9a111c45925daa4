import { randomBytes } from 'node:crypto';
import { KeyshardError } from '../errors';
import { KIND_OF } from '../layout/kinds';
import { restsOnPlain } from '../layout/manifest';
import { KeyNames } from '../layout/names';
import { withLock } from '../pacing/lock';
import { typedScript } from '../protocol/lua';
import { inBatches } from '../redis/batches';
import { quoted } from '../redis/quoting';
import { Collection } from './collection';
import { addElements, removeFields, valuesOf } from './fields';
import { changeTtl, removeKey } from './life';
import { LiveKey } from './live-key';
import { type Element, fieldOf } from './placement';
import { Scan } from './scan';

/** What a killed caller leaves goes by itself after this long. */
const DRAFT_MS = 600_000;

/** KEYS: the draft.  ARGV: how many elements it must have, then a command and what follows its key.  Reply: its length. */
const extend = typedScript(
  'grows',
  `if redis.call(LENGTH, KEYS[1]) < tonumber(ARGV[1]) then return false end
command(KEYS[1], 2)
redis.call('PEXPIRE', KEYS[1], ${DRAFT_MS})
return redis.call(LENGTH, KEYS[1])`,
);

/**
 * KEYS: the destination, the draft.  ARGV: how many elements the draft must have.
 * Reply: 1 if it is in place, 0 if the destination is sharded, nil if the draft is gone.
 */
const putInPlace = typedScript(
  'frees',
  KIND_OF,
  `if redis.call(LENGTH, KEYS[2]) < tonumber(ARGV[1]) then return false end
if kindOf(KEYS[1]) == 'sharded key' then return 0 end
redis.call('UNLINK', KEYS[1])
if ARGV[1] ~= '0' then
  redis.call('RENAME', KEYS[2], KEYS[1])
  redis.call('PERSIST', KEYS[1])
end
return 1`,
);

/** A result that is gathered on the server, beside its destination, which may be one of its operands. */
class Draft {
  size = 0;
  readonly collection: Collection;
  private readonly slot: number;

  constructor(private readonly destination: Collection) {
    const { connection, name, type } = destination;
    const names = new KeyNames(name);
    this.slot = names.slot;
    this.collection = new Collection(
      connection,
      names.companion(`draft.${randomBytes(6).toString('hex')}`),
      type,
    );
  }

  async add(elements: Element[]): Promise<void> {
    const { connection, name, type } = this.collection;
    for (const batch of inBatches(elements, ([member]) => member.length)) {
      const args = [this.size, type.add, ...batch.flatMap((element) => type.addArgs(...element))];
      this.size = Number((await connection.run(extend(type), this.slot, [name], args)) ?? this.lost());
    }
  }

  /** False if the destination is sharded. */
  async rename(): Promise<boolean> {
    const { connection, name, type } = this.collection;
    const keys = [this.destination.name, name];
    return (
      Number((await connection.run(putInPlace(type), this.slot, keys, [this.size])) ?? this.lost()) === 1
    );
  }

  /** It adds first and removes after, so that a member which stays is never missing. */
  async copy(): Promise<void> {
    const { collection, destination } = this;
    const assertWhole = async (): Promise<void> => {
      await collection.connection.call('PEXPIRE', collection.name, DRAFT_MS);
      if ((await collection.length()) < this.size) this.lost();
    };
    for await (const page of new Scan(collection).pages()) {
      await addElements(destination, page).then(assertWhole);
    }
    for await (const page of new Scan(destination).pages()) {
      const kept = await valuesOf(collection, page.map(fieldOf));
      await assertWhole();
      await removeFields(destination, page.filter((_, at) => kept[at] === null).map(fieldOf));
    }
  }

  private lost(): never {
    throw new KeyshardError(
      'UNAVAILABLE',
      `The result for ${quoted(this.destination.name)} was evicted or lost before it was stored. Try again.`,
    );
  }
}

/**
 * Replaces `destination`, whatever it holds, and resolves to its new size. A plain key is replaced in one
 * step. A sharded key stays sharded, and is changed in batches.
 */
export async function store(
  destination: Collection,
  fill: (add: (elements: Element[]) => Promise<void>) => Promise<void>,
): Promise<number> {
  const { connection, name, type } = destination;
  const draft = new Draft(destination);
  try {
    await fill((elements) => draft.add(elements));
    // Two at once would each remove the other's members.
    await withLock(connection, new KeyNames(name).companion('store'), async () => {
      const key = new LiveKey(connection, name);
      const { manifest, keyType } = await key.reload();
      const isPlain = restsOnPlain(manifest);
      if (draft.size === 0 || (!isPlain && manifest.type !== type.name)) await removeKey(key);
      else if (!isPlain) await changeTtl(key, { name: 'PERSIST', args: [] });
      const staysSharded = isPlain ? destination.creation && keyType === 'none' : manifest.type === type.name;
      if (draft.size > 0 && (staysSharded || !(await draft.rename()))) await draft.copy();
    });
    return draft.size;
  } finally {
    await connection.call('UNLINK', draft.collection.name).catch(() => undefined);
  }
}
