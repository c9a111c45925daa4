import type { ChainableCommander, Redis } from 'ioredis';
import type { seeded } from '../support/random';
import type { State } from './history';
import type { SubjectName } from './subjects';

// The *bank* is some elements of the key that only transactions change, each of which leaves their sum at 0. They fall on
// many shards, so any other sum shows half of a transaction. The sum is 0 for a key that has been deleted, too.

const PAIRS = 6;
const ACCOUNTS = Array.from({ length: 2 * PAIRS }, (_, at) => `account${at}`);

type Random = ReturnType<typeof seeded>;

interface Ledger {
  transfer(transaction: ChainableCommander, key: string, random: Random): ChainableCommander;
  read(transaction: ChainableCommander, key: string, account: string): ChainableCommander;
  /** What the account with that index adds to the sum, given what it holds. */
  worth(held: number, index: number): number;
}

function moving(
  add: (transaction: ChainableCommander, key: string, account: string, amount: number) => unknown,
) {
  return (transaction: ChainableCommander, key: string, random: Random) => {
    const amount = 1 + random.below(100);
    add(transaction, key, random.pick(ACCOUNTS), -amount);
    add(transaction, key, random.pick(ACCOUNTS), amount);
    return transaction;
  };
}

const LEDGERS: Record<SubjectName, Ledger> = {
  hash: {
    transfer: moving((transaction, key, account, amount) => transaction.hincrby(key, account, amount)),
    read: (transaction, key, account) => transaction.hget(key, account),
    worth: (held) => held,
  },
  zset: {
    transfer: moving((transaction, key, account, amount) => transaction.zincrby(key, amount, account)),
    read: (transaction, key, account) => transaction.zscore(key, account),
    worth: (held) => held,
  },
  // Members come and go in pairs, of which one counts as 1 and the other as -1.
  set: {
    transfer(transaction, key, random) {
      const [first, command] = [random.below(PAIRS), random.pick(['sadd', 'srem'] as const)];
      return transaction[command](key, ACCOUNTS[first]!)[command](key, ACCOUNTS[first + PAIRS]!);
    },
    read: (transaction, key, account) => transaction.sismember(key, account),
    worth: (held, index) => (index < PAIRS ? held : -held),
  },
};

function sumOf(subject: SubjectName, held: unknown[]) {
  return held.reduce<number>((sum, one, index) => sum + LEDGERS[subject].worth(Number(one), index), 0);
}

async function repliesOf(transaction: ChainableCommander) {
  return (await transaction.exec())!.map(([error, reply]) => {
    if (error) throw error;
    return reply;
  });
}

export function transfer(client: Redis, key: string, subject: SubjectName, random: Random) {
  return repliesOf(LEDGERS[subject].transfer(client.multi(), key, random));
}

/** Resolves to the sum that one transaction reads. */
export async function audit(client: Redis, key: string, subject: SubjectName) {
  const transaction = client.multi();
  for (const account of ACCOUNTS) LEDGERS[subject].read(transaction, key, account);
  return sumOf(subject, await repliesOf(transaction));
}

/** Takes the accounts out of a key's contents, and gives their sum. */
export function closeAccounts(contents: Map<string, State>, subject: SubjectName) {
  const held = ACCOUNTS.map((account) =>
    subject === 'set' ? contents.has(account) : (contents.get(account) ?? 0),
  );
  for (const account of ACCOUNTS) contents.delete(account);
  return sumOf(subject, held);
}
