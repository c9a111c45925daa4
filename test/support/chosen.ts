/** `npm test` runs the usual tests, and `npm run test:extended` the others. docs/development.md says which go where. */
export type Selection = 'usual' | 'extended' | 'all';

/** One process's share of a file. The tests of a slow file are dealt out in turn to several `parts`, which count from 0. */
export interface Share {
  selection: Selection;
  part: number;
  parts: number;
}

/** Which of a file's tests the present process runs. */
class Chosen {
  private share: Share = { selection: 'all', part: 0, parts: 1 };
  private dealt = 0;

  /** Comes before a file is loaded. */
  begin(share: Share) {
    this.share = share;
    this.dealt = 0;
  }

  /** Call it once for each test, in their order. */
  takes(name: string, { isExtended }: { isExtended: boolean }) {
    const { selection, part, parts } = this.share;
    if (selection === (isExtended ? 'usual' : 'extended')) return false;
    return new RegExp(process.env.ONLY ?? '').test(name) && this.dealt++ % parts === part;
  }
}

export const chosen = new Chosen();
