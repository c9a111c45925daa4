import { median } from '../src/bench/load';

export interface Row {
  work: string;
  result: string;
  target?: string;
  isMet?: boolean;
}

export type Contenders<Name extends string> = Record<Name, () => Promise<number>>;

export class Rounds<Name extends string> {
  constructor(private readonly rounds: Record<Name, number>[]) {}

  median(name: Name): number {
    return median(this.rounds.map((round) => round[name]));
  }

  /** The median of each round's own ratio, so that a slow spell of the machine cancels out. */
  ratio(name: Name, against: Name): number {
    return median(this.rounds.map((round) => round[name] / round[against]));
  }
}

/** Runs the contenders in turn, `count` times, starting each round with the next. */
export async function interleave<Name extends string>(
  count: number,
  contenders: Contenders<Name>,
  warmUps = 1,
): Promise<Rounds<Name>> {
  const names = Object.keys(contenders) as Name[];
  const rounds: Record<Name, number>[] = [];
  for (let round = 0; round < warmUps + count; round++) {
    const results = {} as Record<Name, number>;
    for (let turn = 0; turn < names.length; turn++) {
      const name = names[(round + turn) % names.length]!;
      results[name] = await contenders[name]();
    }
    rounds.push(results);
  }
  return new Rounds(rounds.slice(warmUps));
}

/** Calls a second. It reads the clock rarely, so that it can measure calls that cost less than that. */
export async function throughput(
  call: (index: number) => unknown,
  inFlight: number,
  durationMs = 250,
): Promise<number> {
  const startedAt = performance.now();
  let [calls, isOver] = [0, false];
  const keepCalling = async (): Promise<void> => {
    while (!isOver) {
      await call(calls++);
      if (calls % 64 === 0) isOver ||= performance.now() - startedAt > durationMs;
    }
  };
  await Promise.all(Array.from({ length: inFlight }, keepCalling));
  return (calls * 1000) / (performance.now() - startedAt);
}

export function atLeast(work: string, ratio: number, target: number, detail = ''): Row {
  return {
    work,
    result: `${ratio.toFixed(2)}x${detail && ` (${detail})`}`,
    target: `${target}x or more`,
    isMet: ratio >= target,
  };
}

export function atMost(work: string, value: number, target: number, unit: string, detail = ''): Row {
  const result = `${value.toFixed(value < 100 ? 2 : 0)}${unit}${detail && ` (${detail})`}`;
  return { work, result, target: `${target}${unit} or less`, isMet: value <= target };
}

export function thousands(perSecond: number): string {
  return `${Math.round(perSecond / 1000)}k/s`;
}
