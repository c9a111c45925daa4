import { LOOKS_LIKE_ID } from '../layout/likeness';
import { type Bytes, toName } from '../redis/bytes';

export interface TemplateRow {
  template: string | Buffer;
  keys: number;
  bytes: number;
}

/**
 * A node in the tree of key names, which has a level for each segment between colons. `keys` and `bytes` are the totals
 * of the names that end at this node.
 */
interface Branch {
  keys: number;
  bytes: number;
  children: Map<string, Branch>;
  /** The names of a few string keys that end one level below this branch. */
  strings?: Bytes[];
  /** So many different segments have followed this one that they are all taken for ids. */
  isCollapsed: boolean;
}

const ANY = '*';
const MAX_DEPTH = 6;
/** After this many different segments in one place, they are all taken for ids. */
const MAX_VARIANTS = 32;
const MAX_FIRST_SEGMENTS = 1000;
const EXAMPLES = 3;
const MAX_BRANCHES = 50_000;

function segmentsOf(name: Bytes): string[] {
  return name
    .split(':', MAX_DEPTH + 1)
    .map((segment, depth) => (depth === MAX_DEPTH || LOOKS_LIKE_ID.test(segment) ? ANY : segment));
}

function newBranch(): Branch {
  return { keys: 0, bytes: 0, children: new Map(), isCollapsed: false };
}

/** Groups keys by the shape of their names, such as user:*:cart, in bounded memory. */
export class Templates {
  private readonly root = newBranch();
  private branches = 0;

  /** Counts `keys` and `bytes` towards the template of a name. */
  add(name: Bytes, keys: number, bytes: number, { isString = false } = {}): void {
    let parent = this.root;
    let at = this.root;
    for (const segment of segmentsOf(name)) {
      parent = at;
      at = this.child(parent, segment);
    }
    at.keys += keys;
    at.bytes += bytes;
    if (!isString) return;
    parent.strings ??= [];
    if (parent.strings.length < EXAMPLES) parent.strings.push(name);
  }

  /** The template that a name was counted under. The name must have been added. */
  templateOf(name: Bytes): Bytes {
    const segments = this.pathTo(name).map(({ segment }) => segment);
    return segments.join(':') as Bytes;
  }

  /** Some other strings whose names differ from this one's only after the last colon. */
  stringsBeside(name: Bytes): Bytes[] {
    const stemOf = (key: Bytes): string => key.slice(0, key.lastIndexOf(':'));
    const strings = this.pathTo(name).at(-2)?.branch?.strings ?? [];
    return strings.filter((other) => other !== name && stemOf(other) === stemOf(name));
  }

  rows(): TemplateRow[] {
    const rows: TemplateRow[] = [];
    const visit = ({ keys, bytes, children }: Branch, path: string[]): void => {
      if (keys > 0 || bytes > 0) rows.push({ template: toName(path.join(':') as Bytes), keys, bytes });
      for (const [segment, child] of children) visit(child, [...path, segment]);
    };
    visit(this.root, []);
    return rows;
  }

  private pathTo(name: Bytes): { segment: string; branch: Branch | undefined }[] {
    let branch: Branch | undefined = this.root;
    return segmentsOf(name).map((wanted) => {
      const segment = branch?.children.has(wanted) ? wanted : ANY;
      branch = branch?.children.get(segment);
      return { segment, branch };
    });
  }

  /**
   * The child of `parent` for a segment, which is created if need be. If a limit leaves no room for a new one, it
   * returns the child `*`, which stands for any id.
   */
  private child(parent: Branch, wanted: string): Branch {
    const isRoot = parent === this.root;
    const isNew = !parent.children.has(wanted);
    if (isNew && !isRoot && parent.children.size >= MAX_VARIANTS) this.collapse(parent);
    const isFull = this.branches >= MAX_BRANCHES || (isRoot && parent.children.size >= MAX_FIRST_SEGMENTS);
    const segment = parent.isCollapsed || (isNew && isFull) ? ANY : wanted;
    let child = parent.children.get(segment);
    if (!child) {
      child = newBranch();
      parent.children.set(segment, child);
      this.branches++;
    }
    return child;
  }

  /** Merges all children of a branch into the one for ids. */
  private collapse(parent: Branch): void {
    const { children } = parent;
    parent.children = new Map();
    parent.isCollapsed = true;
    for (const child of children.values()) this.merge(child, this.child(parent, ANY));
  }

  private merge(from: Branch, into: Branch): void {
    this.branches--;
    into.keys += from.keys;
    into.bytes += from.bytes;
    for (const [segment, child] of from.children) this.merge(child, this.child(into, segment));
  }
}
